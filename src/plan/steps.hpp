// The steps of an expert layer around its GEMMs. A slot is one of a token's choices of expert.
//
// Most are written once for both backends, as what happens to a run of one row. The backend's
// `Runs` type says how long a run is and moves it as floats; past a view's edge it reads zeros and
// writes nothing.
#pragma once

#include "plan/dispatch.hpp"
#include "plan/gating.hpp"
#include "plan/views.hpp"

namespace ragtile::plan {

template <class Step>
concept RunStep = requires(const Step& step) { step.extent(); };

constexpr int32_t kNoExpert = -1;

// Gives each slot a row, in order of expert and then of slot.
struct Sort {
  View ids;  // [1, T, k], INT32 or INT64
  int32_t experts;
  int32_t* ends;  // [E]
  int32_t* rows;  // [T, k]; kNoExpert for an id out of range

  [[nodiscard]] RAGTILE_SHARED uint32_t slots() const { return ids.rows * ids.columns; }

  [[nodiscard]] RAGTILE_SHARED int64_t place_of(uint32_t slot) const {
    if (ids.row_stride == ids.columns && ids.column_stride == 1) return slot;
    return slot / ids.columns * ids.row_stride + slot % ids.columns * ids.column_stride;
  }

  [[nodiscard]] RAGTILE_SHARED int32_t expert_of(int64_t id) const {
    return id >= 0 && id < experts ? static_cast<int32_t>(id) : kNoExpert;
  }
};

struct Routing {
  const int32_t* rows;  // as Sort leaves them
  int32_t top_k;
  View weights;  // [1, T, k], or absent for ones

  // Calls `visit(row, weight)` for each of a token's slots that has an expert, in order.
  template <class Visitor>
  RAGTILE_SHARED void for_each_slot(int32_t token, Visitor visit) const {
    for (int32_t choice = 0; choice < top_k; ++choice) {
      const int32_t row = rows[int64_t{token} * top_k + choice];
      if (row != kNoExpert) visit(row, weight(token, choice));
    }
  }

  [[nodiscard]] RAGTILE_SHARED float weight(int32_t token, int32_t choice) const {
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

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t token, int32_t column) const {
    float values[Runs::kLength];
    Runs::load(tokens, token, column, values);
    routing.for_each_slot(token, [&](int32_t row, float weight) {
      float weighted[Runs::kLength];
      for (int i = 0; i < Runs::kLength; ++i) weighted[i] = weight * values[i];
      Runs::store(rows.with_dense_rows(), row, column, weighted);
    });
  }
};

// Quantizes each token once, and copies its codes and scales to its rows.
struct QuantizingScatter {
  View tokens;
  BlockFp8View rows;
  Routing routing;
};

// Sums each token's rows, times their weights, in FP32 and in the order of its slots.
struct Combine {
  View tokens;
  View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens; }

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t token, int32_t column) const {
    float sums[Runs::kLength] = {};
    routing.for_each_slot(token, [&](int32_t row, float weight) {
      float values[Runs::kLength];
      Runs::load(rows.with_dense_rows(), row, column, values);
      for (int i = 0; i < Runs::kLength; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    });
    Runs::store(tokens, token, column, sums);
  }
};

// The gradient of the routing weights: each slot's row times its token.
struct SlotProducts {
  View tokens;
  View rows;
  Routing routing;
  float* out;  // [T, k]

  [[nodiscard]] RAGTILE_SHARED int32_t slots() const { return tokens.rows * routing.top_k; }

  // Over every `parts`-th run, starting with run `part`.
  template <class Runs>
  [[nodiscard]] RAGTILE_SHARED float partial_sum(int32_t slot, int part, int parts) const {
    const int32_t row = routing.rows[slot];
    if (row == kNoExpert) return 0;
    float sums[Runs::kLength] = {};
    for (int32_t column = part * Runs::kLength; column < tokens.columns;
         column += parts * Runs::kLength) {
      float first[Runs::kLength];
      float second[Runs::kLength];
      Runs::load(tokens.with_dense_rows(), slot / routing.top_k, column, first);
      Runs::load(rows.with_dense_rows(), row, column, second);
      for (int i = 0; i < Runs::kLength; ++i) sums[i] = fmaf(first[i], second[i], sums[i]);
    }
    float sum = 0;
    for (const float part_sum : sums) sum += part_sum;
    return sum;
  }
};

// The gate and up columns of the first GEMM's result. Alternating ones move as whole runs too.
struct Halves {
  View first;   // the gate columns, or all if they alternate
  View second;  // the up columns, or absent

  static Halves of(const View& both, bool interleaved) {
    if (interleaved) return {both, {}};
    const int32_t columns = both.columns / 2;
    return {both.window(0, 0, 0, both.rows, columns),
            both.window(0, 0, columns, both.rows, columns)};
  }

  template <class Runs, int kLength = Runs::kLength>
  RAGTILE_SHARED void load(int32_t row, int32_t column, GateAndUp (&pairs)[kLength]) const {
    float runs[2][kLength];
    if (second.present()) {
      Runs::load(first, row, column, runs[0]);
      Runs::load(second, row, column, runs[1]);
      for (int i = 0; i < kLength; ++i) pairs[i] = {runs[0][i], runs[1][i]};
    } else {
      Runs::load(first, row, 2 * column, runs[0]);
      Runs::load(first, row, 2 * column + kLength, runs[1]);
      for (int i = 0; i < 2 * kLength; i += 2) {
        pairs[i / 2] = {runs[i / kLength][i % kLength], runs[i / kLength][i % kLength + 1]};
      }
    }
  }

  template <class Runs, int kLength = Runs::kLength>
  RAGTILE_SHARED void store(int32_t row, int32_t column, const GateAndUp (&pairs)[kLength]) const {
    const bool apart = second.present();
    float runs[2][kLength];
    for (int i = 0; i < kLength; ++i) {
      const auto alternating = [&](int j) {
        return j % 2 == 0 ? pairs[j / 2].gate : pairs[j / 2].up;
      };
      runs[0][i] = apart ? pairs[i].gate : alternating(i);
      runs[1][i] = apart ? pairs[i].up : alternating(kLength + i);
    }
    Runs::store(first, row, apart ? column : 2 * column, runs[0]);
    Runs::store(apart ? second : first, row, apart ? column : 2 * column + kLength, runs[1]);
  }
};

struct Gate {
  Halves inputs;
  View out;
  Gating gating;

  [[nodiscard]] const View& extent() const { return out; }

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t row, int32_t column) const {
    GateAndUp pairs[Runs::kLength];
    inputs.load<Runs>(row, column, pairs);
    float gated[Runs::kLength];
    for (int i = 0; i < Runs::kLength; ++i) gated[i] = gating.apply(pairs[i]);
    Runs::store(out, row, column, gated);
  }
};

struct GateGradient {
  Halves inputs;
  View dy;
  Halves out;
  Gating gating;

  [[nodiscard]] const View& extent() const { return dy; }

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t row, int32_t column) const {
    float outer[Runs::kLength];
    Runs::load(dy, row, column, outer);
    GateAndUp pairs[Runs::kLength];
    inputs.load<Runs>(row, column, pairs);
    for (int i = 0; i < Runs::kLength; ++i) {
      const GateAndUp inner = gating.derivatives(pairs[i]);
      pairs[i] = {outer[i] * inner.gate, outer[i] * inner.up};
    }
    out.store<Runs>(row, column, pairs);
  }
};

}  // namespace ragtile::plan
