// The row operations that apply an expert's activation, where its first GEMM does not.
#pragma once

#include "ops/moe/gating.hpp"
#include "ops/moe/row_ops.hpp"

namespace ragtile {

// The gate and up columns of the first GEMM's result. Interleaved ones also move as whole vectors.
struct Halves {
  View first;   // the gate columns, or all if they alternate
  View second;  // the up columns, if they come after those
  UpRows up_rows;

  static Halves of(const View& both, UpRows up_rows) {
    if (up_rows != UpRows::kAfterGate) return {both, {}, up_rows};
    const int32_t columns = both.columns / 2;
    return {both.window(0, 0, 0, both.rows, columns),
            both.window(0, 0, columns, both.rows, columns), up_rows};
  }

  template <class Vectors, int kLength = Vectors::kLength>
  RAGTILE_HOST_DEVICE void load(int32_t row, int32_t column, GateAndUp (&pairs)[kLength]) const {
    float vectors[2][kLength];
    if (up_rows == UpRows::kNone) {
      Vectors::load(first, row, column, vectors[0]);
      for (int i = 0; i < kLength; ++i) pairs[i] = {vectors[0][i], 1};
    } else if (up_rows == UpRows::kAfterGate) {
      Vectors::load(first, row, column, vectors[0]);
      Vectors::load(second, row, column, vectors[1]);
      for (int i = 0; i < kLength; ++i) pairs[i] = {vectors[0][i], vectors[1][i]};
    } else {
      Vectors::load(first, row, 2 * column, vectors[0]);
      Vectors::load(first, row, 2 * column + kLength, vectors[1]);
      for (int i = 0; i < 2 * kLength; i += 2) {
        pairs[i / 2] = {vectors[i / kLength][i % kLength], vectors[i / kLength][i % kLength + 1]};
      }
    }
  }

  template <class Vectors, int kLength = Vectors::kLength>
  RAGTILE_HOST_DEVICE void store(int32_t row, int32_t column,
                                 const GateAndUp (&pairs)[kLength]) const {
    const bool apart = up_rows != UpRows::kInterleaved;
    float vectors[2][kLength];
    for (int i = 0; i < kLength; ++i) {
      const auto alternating = [&](int j) {
        return j % 2 == 0 ? pairs[j / 2].gate : pairs[j / 2].up;
      };
      vectors[0][i] = apart ? pairs[i].gate : alternating(i);
      vectors[1][i] = apart ? pairs[i].up : alternating(kLength + i);
    }
    Vectors::store(first, row, apart ? column : 2 * column, vectors[0]);
    if (up_rows == UpRows::kNone) return;
    Vectors::store(apart ? second : first, row, apart ? column : 2 * column + kLength, vectors[1]);
  }
};

struct GatedValues {
  Halves inputs;
  Gating gating;

  template <class Vectors>
  RAGTILE_HOST_DEVICE void read(int32_t row, int32_t column,
                                float (&values)[Vectors::kLength]) const {
    GateAndUp pairs[Vectors::kLength];
    inputs.load<Vectors>(row, column, pairs);
    gating.visit([&](const Gating& known) {
      for (int i = 0; i < Vectors::kLength; ++i)
        values[i] = known.apply<typename Vectors::Math>(pairs[i]);
    });
  }
};

struct Gate {
  GatedValues gated;
  View out;
  Groups groups = {};

  [[nodiscard]] const View& extent() const { return out; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float values[Vectors::kLength];
    gated.read<Vectors>(row, column, values);
    Vectors::store(out, row, column, values);
  }
};

// Gives the same bits as a Gate that writes BF16, followed by a quantizer.
struct QuantizingGate {
  GatedValues gated;
  BlockFp8View rows;
  Groups groups = {};

  [[nodiscard]] const View& source() const { return rows.data; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void read(int32_t row, int32_t column,
                                float (&values)[Vectors::kLength]) const {
    gated.read<Vectors>(row, column, values);
    Vectors::round_to_bfloat16(values);
  }

  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_target(int32_t row, Visitor visit) const {
    visit(row);
  }
};

}  // namespace ragtile
