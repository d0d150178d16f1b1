// The steps of an expert layer around its GEMMs. A slot is one of a token's choices of expert.
//
// Most are written once for both backends, as what happens to a run of one row. The backend's
// `Runs` type says how long a run is and moves it as floats; past a view's edge it reads zeros and
// writes nothing. Its `load_each` visits a run of each of several rows in order, but for kNoExpert.
#pragma once

#include "plan/dispatch.hpp"
#include "plan/gating.hpp"
#include "plan/views.hpp"

namespace ragtile::plan {

template <class Step>
concept RunStep = requires(const Step& step) { step.extent(); };

// Reads a run of one row of `source()`, and writes it as block FP8 to some of `rows`.
template <class Step>
concept QuantizingStep = requires(const Step& step) { step.source(); };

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
      const int32_t own = row(token, choice);
      if (own != kNoExpert) visit(own, weight(token, choice));
    }
  }

  [[nodiscard]] RAGTILE_SHARED int32_t row(int32_t token, int32_t choice) const {
    return rows[int64_t{token} * top_k + choice];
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

  [[nodiscard]] const View& source() const { return tokens; }

  template <class Runs>
  RAGTILE_SHARED void read(int32_t token, int32_t column, float (&values)[Runs::kLength]) const {
    Runs::load(tokens, token, column, values);
  }

  template <class Visitor>
  RAGTILE_SHARED void for_each_target(int32_t token, Visitor visit) const {
    routing.for_each_slot(token, [&](int32_t row, float) { visit(row); });
  }
};

// Sums each token's rows, times their weights, in FP32 and in the order of its slots.
struct Combine {
  static constexpr int kBatch = 4;  // rows that a GPU has in flight at once

  View tokens;
  View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens; }

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t token, int32_t column) const {
    float sums[Runs::kLength] = {};
    for (int32_t first = 0; first < routing.top_k; first += kBatch) {
      int32_t sources[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        sources[i] = first + i < routing.top_k ? routing.row(token, first + i) : kNoExpert;
      }
      float weights[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        weights[i] = routing.weight(token, lesser(first + i, routing.top_k - 1));
      }
      Runs::load_each(rows.with_dense_rows(), sources, column, [&](int slot, const auto& values) {
        for (int i = 0; i < Runs::kLength; ++i) sums[i] = fmaf(weights[slot], values[i], sums[i]);
      });
    }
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

struct GatedValues {
  Halves inputs;
  Gating gating;

  template <class Runs>
  RAGTILE_SHARED void read(int32_t row, int32_t column, float (&values)[Runs::kLength]) const {
    GateAndUp pairs[Runs::kLength];
    inputs.load<Runs>(row, column, pairs);
    gating.visit([&](const Gating& known) {
      for (int i = 0; i < Runs::kLength; ++i) values[i] = known.apply(pairs[i]);
    });
  }
};

struct Gate {
  GatedValues gated;
  View out;

  [[nodiscard]] const View& extent() const { return out; }

  template <class Runs>
  RAGTILE_SHARED void compute(int32_t row, int32_t column) const {
    float values[Runs::kLength];
    gated.read<Runs>(row, column, values);
    Runs::store(out, row, column, values);
  }
};

// Gives the bits of Gate into BF16, and then quantizing.
struct QuantizingGate {
  GatedValues gated;
  BlockFp8View rows;

  [[nodiscard]] const View& source() const { return rows.data; }

  template <class Runs>
  RAGTILE_SHARED void read(int32_t row, int32_t column, float (&values)[Runs::kLength]) const {
    gated.read<Runs>(row, column, values);
    Runs::round_to_bfloat16(values);
  }

  template <class Visitor>
  RAGTILE_SHARED void for_each_target(int32_t row, Visitor visit) const {
    visit(row);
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
