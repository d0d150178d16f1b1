// The row operations of an expert layer, which run around its GEMMs. A slot is one of a token's k
// choices of expert.
//
// Most are written once for both backends, as what happens to one vector of one row. The backend's
// `Vectors` type sets the vector's length, and loads and stores it as floats. Past a view's edge it
// reads zeros and writes nothing. Its `load_each` visits a vector of each of several rows in order,
// and skips the rows that are kNoExpert.
#pragma once

#include "formats/quantized_view.hpp"
#include "formats/table.hpp"
#include "ops/moe/expert_ids.hpp"
#include "ops/moe/gating.hpp"

namespace ragtile {

// Its `compute` is called for each vector of `extent()`.
template <class Op>
concept RowOp = requires(const Op& op) { op.extent(); };

// Reads a vector of one row of `source()`, and writes it as block FP8 to some of `rows`.
template <class Op>
concept QuantizingRowOp = requires(const Op& op) { op.source(); };

// Gives each slot a row, in order of expert and then of slot.
struct Sort {
  ExpertIds ids;
  int32_t* ends;              // [E]
  int32_t* rows;              // [T, k]; kNoExpert for an id out of range
  int32_t* tokens = nullptr;  // if given, gets each row's token
};

struct Routing {
  const int32_t* rows;  // as Sort leaves them
  int32_t top_k;
  View weights;  // [1, T, k], or absent for ones

  // Calls `visit(row, weight)` for each of a token's slots that has an expert, in order.
  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_slot(int32_t token, Visitor visit) const {
    for (int32_t choice = 0; choice < top_k; ++choice) {
      const int32_t own = row(token, choice);
      if (own != kNoExpert) visit(own, weight(token, choice));
    }
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t row(int32_t token, int32_t choice) const {
    return rows[int64_t{token} * top_k + choice];
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE float weight(int32_t token, int32_t choice) const {
    if (!weights.present()) return 1;
    return visit_float(weights.dtype, [&]<class Number>(Number) {
      return weights.at<Number>(0, token, choice)->value();
    });
  }
};

// Copies each token to its rows, times each slot's weight.
struct Scatter {
  View tokens;
  View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t column) const {
    float values[Vectors::kLength];
    Vectors::load(tokens, token, column, values);
    routing.for_each_slot(token, [&](int32_t row, float weight) {
      float weighted[Vectors::kLength];
      for (int i = 0; i < Vectors::kLength; ++i) weighted[i] = weight * values[i];
      Vectors::store(rows.with_dense_rows(), row, column, weighted);
    });
  }
};

// Copies rows to another type or layout.
struct Convert {
  static constexpr bool kGpuOnly = true;

  View source_rows;
  View out;

  [[nodiscard]] const View& extent() const { return out; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float values[Vectors::kLength];
    Vectors::load(source_rows, row, column, values);
    Vectors::store(out, row, column, values);
  }
};

// Quantizes each token once, and copies its codes and scales to its rows.
struct QuantizingScatter {
  View tokens;
  BlockFp8View rows;
  Routing routing;

  [[nodiscard]] const View& source() const { return tokens; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void read(int32_t token, int32_t column,
                                float (&values)[Vectors::kLength]) const {
    Vectors::load(tokens, token, column, values);
  }

  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_target(int32_t token, Visitor visit) const {
    routing.for_each_slot(token, [&](int32_t row, float) { visit(row); });
  }
};

// Sums each token's rows, times their weights, in FP32 and in the order of its slots.
// A GPU has kBatch rows in flight at once.
template <int kBatch>
struct CombineInBatches {
  View tokens;
  View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t column) const {
    compute<Vectors>(token, column, [] {});
  }

  // Calls `wait_for_rows` after it has read some of the routing, and before it reads those rows.
  template <class Vectors, class Wait>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t column, Wait wait_for_rows) const {
    float accumulators[Vectors::kLength] = {};
    for (int32_t first = 0; first < routing.top_k; first += kBatch) {
      int32_t sources[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        sources[i] = first + i < routing.top_k ? routing.row(token, first + i) : kNoExpert;
      }
      float weights[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        weights[i] = routing.weight(token, min(first + i, routing.top_k - 1));
      }
      wait_for_rows();
      Vectors::load_each(rows.with_dense_rows(), sources, column,
                         [&](int slot, const auto& values) {
                           for (int i = 0; i < Vectors::kLength; ++i)
                             accumulators[i] = fmaf(weights[slot], values[i], accumulators[i]);
                         });
    }
    Vectors::store(tokens, token, column, accumulators);
  }
};

using Combine = CombineInBatches<4>;

// For few tokens, where latency is all. The routing must be final before the previous kernel lets
// this one start, and there must be at least one choice.
struct EarlyCombine : CombineInBatches<8> {
  static constexpr bool kGpuOnly = true;
};

// The gradient of the routing weights: each slot's row times its token.
struct SlotProducts {
  View tokens;
  View rows;
  Routing routing;
  float* out;  // [T, k]

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t slots() const { return tokens.rows * routing.top_k; }

  // Sums every `parts`-th vector, starting with vector `part`.
  template <class Vectors>
  [[nodiscard]] RAGTILE_HOST_DEVICE float partial_sum(int32_t slot, int part, int parts) const {
    const int32_t row = routing.rows[slot];
    if (row == kNoExpert) return 0;
    float accumulators[Vectors::kLength] = {};
    for (int32_t column = part * Vectors::kLength; column < tokens.columns;
         column += parts * Vectors::kLength) {
      float first[Vectors::kLength];
      float second[Vectors::kLength];
      Vectors::load(tokens.with_dense_rows(), slot / routing.top_k, column, first);
      Vectors::load(rows.with_dense_rows(), row, column, second);
      for (int i = 0; i < Vectors::kLength; ++i)
        accumulators[i] = fmaf(first[i], second[i], accumulators[i]);
    }
    float sum = 0;
    for (const float part_sum : accumulators) sum += part_sum;
    return sum;
  }
};

// The gate and up columns of the first GEMM's result. Interleaved ones also move as whole vectors.
struct Halves {
  View first;   // the gate columns, or all if they alternate
  View second;  // the up columns, or absent

  static Halves of(const View& both, bool interleaved) {
    if (interleaved) return {both, {}};
    const int32_t columns = both.columns / 2;
    return {both.window(0, 0, 0, both.rows, columns),
            both.window(0, 0, columns, both.rows, columns)};
  }

  template <class Vectors, int kLength = Vectors::kLength>
  RAGTILE_HOST_DEVICE void load(int32_t row, int32_t column, GateAndUp (&pairs)[kLength]) const {
    float vectors[2][kLength];
    if (second.present()) {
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
    const bool apart = second.present();
    float vectors[2][kLength];
    for (int i = 0; i < kLength; ++i) {
      const auto alternating = [&](int j) {
        return j % 2 == 0 ? pairs[j / 2].gate : pairs[j / 2].up;
      };
      vectors[0][i] = apart ? pairs[i].gate : alternating(i);
      vectors[1][i] = apart ? pairs[i].up : alternating(kLength + i);
    }
    Vectors::store(first, row, apart ? column : 2 * column, vectors[0]);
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

struct GateGradient {
  Halves inputs;
  View dy;
  Halves out;
  Gating gating;

  [[nodiscard]] const View& extent() const { return dy; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float outer[Vectors::kLength];
    Vectors::load(dy, row, column, outer);
    GateAndUp pairs[Vectors::kLength];
    inputs.load<Vectors>(row, column, pairs);
    for (int i = 0; i < Vectors::kLength; ++i) {
      const GateAndUp inner = gating.derivatives<typename Vectors::Math>(pairs[i]);
      pairs[i] = {outer[i] * inner.gate, outer[i] * inner.up};
    }
    out.store<Vectors>(row, column, pairs);
  }
};

}  // namespace ragtile
