// The row operations of an expert layer, which run around its GEMMs. A slot is one of a token's k
// choices of expert.
//
// Most are written once for both backends, as what happens to one vector of one row. The backend's
// `Vectors` type sets the vector's length, and loads and stores it as floats. Past a view's edge it
// reads zeros and writes nothing. Its `load_each` visits a vector of each of several rows in order,
// and skips the rows that are kNoExpert. Its `copy_codes` copies a vector of bytes between rows.
#pragma once

#include "core/groups.hpp"
#include "formats/quantized_view.hpp"
#include "formats/table.hpp"
#include "ops/moe/expert_ids.hpp"

namespace ragtile {

// Its `compute` is called for each vector of `extent()`.
template <class Op>
concept RowOp = requires(const Op& op) { op.extent(); };

// Reads a vector of one row of `source()`, and writes it as block FP8 to some of `rows`.
template <class Op>
concept QuantizingRowOp = requires(const Op& op) { op.source(); };

// An operation that has `groups` neither reads nor writes the rows past their counts.
template <class Op>
RAGTILE_HOST_DEVICE bool leaves_out(const Op& op, int32_t row) {
  if constexpr (requires { op.groups; }) {
    return op.groups.is_past_count(row);
  } else {
    return false;
  }
}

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
  View source_rows;
  View out;
  Groups groups = {};

  [[nodiscard]] const View& extent() const { return out; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float values[Vectors::kLength];
    Vectors::load(source_rows, row, column, values);
    Vectors::store(out, row, column, values);
  }
};

// The quantizer for rows that a mask may leave out.
struct QuantizingConvert {
  View source_rows;
  BlockFp8View rows;
  Groups groups;

  [[nodiscard]] const View& source() const { return source_rows; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void read(int32_t row, int32_t column,
                                float (&values)[Vectors::kLength]) const {
    Vectors::load(source_rows, row, column, values);
  }

  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_target(int32_t row, Visitor visit) const {
    visit(row);
  }
};

// Copies the codes and scales of each quantized token to its rows.
struct CodeScatter {
  BlockFp8View tokens;
  BlockFp8View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens.data; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t column) const {
    constexpr int kBlockColumns = formats::Fp8_1x128::kBlockColumns;
    const float scale = *tokens.scales.at<float>(0, token, column / kBlockColumns);
    routing.for_each_slot(token, [&](int32_t row, float) {
      Vectors::copy_codes(tokens.data, token, rows.data, row, column);
      if (column % kBlockColumns == 0)
        *rows.scales.at<float>(0, row, column / kBlockColumns) = scale;
    });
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

}  // namespace ragtile
