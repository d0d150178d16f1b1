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

// Reads a vector of one row of `source()`, and writes it as FP8 to some of `rows`, which may have
// one scale for each token.
template <class Op>
concept QuantizingRowOp = requires(const Op& op) { op.source(); };

// Its `compute` is called for each item by a team of Team::kSize threads, who can `sum` a value.
template <class Op>
concept TeamOp = requires(const Op& op) { op.items(); };

// An operation that has `groups` neither reads nor writes the rows past their counts.
template <class Op>
RAGTILE_HOST_DEVICE bool leaves_out(const Op& op, int32_t row) {
  if constexpr (requires { op.groups; }) {
    return op.groups.is_past_count(row);
  } else {
    return false;
  }
}

// Each slot has a row, in order of expert and then of slot.
struct SortedSlots {
  int32_t* ends = nullptr;    // [E]
  int32_t* rows = nullptr;    // [T, k]; kNoExpert for an id out of range
  int32_t* tokens = nullptr;  // each row's token, or null if that is not wanted

  // A caller keeps all three in one array.
  static constexpr int64_t packed_size(int64_t experts, int64_t slots) {
    return experts + 2 * slots;
  }
  static SortedSlots packed_in(const View& array, int32_t experts, int32_t slots) {
    auto* const ends = static_cast<int32_t*>(array.data);
    return {ends, ends + experts, ends + experts + slots};
  }
  [[nodiscard]] View packed(int32_t experts, int32_t slots) const {
    return {
        ends, RAGTILE_DTYPE_INT32, 1, 1, static_cast<int32_t>(packed_size(experts, slots)), 0, 0,
        1};
  }

  [[nodiscard]] Groups groups(int32_t experts, int32_t slots) const {
    return {Groups::Kind::kEnds, experts, slots, 0, ends};
  }
};

struct Sort : SortedSlots {
  ExpertIds ids;
};

// Does the work of a sort for tokens with one slot each, which come in runs that are each in order
// of expert already, as after an exchange between ranks.
struct MergeRuns : SortedSlots {
  View counts;  // INT32 [1, runs, E]

  [[nodiscard]] int32_t items() const { return counts.rows * counts.columns; }

  template <class Team>
  RAGTILE_HOST_DEVICE void compute(int32_t item, Team team) const {
    const int32_t experts = counts.columns;
    const int32_t expert = item % experts;
    const auto count_of = [&](int32_t i) {
      return *counts.at<int32_t>(0, i / experts, i % experts);
    };
    int32_t first_token = 0;
    int32_t first_row = 0;
    for (int32_t other = team.member; other < counts.rows * experts; other += Team::kSize) {
      if (other < item) first_token += count_of(other);
      if (other % experts < expert + (other < item ? 1 : 0)) first_row += count_of(other);
    }
    first_token = team.sum(first_token);
    first_row = team.sum(first_row);
    const int32_t count = count_of(item);
    for (int32_t i = team.member; i < count; i += Team::kSize) {
      rows[first_token + i] = first_row + i;
      tokens[first_row + i] = first_token + i;
    }
    if (team.member == 0 && item / experts == counts.rows - 1) ends[expert] = first_row + count;
  }
};

struct Routing {
  const int32_t* rows;  // as Sort leaves them
  int32_t top_k;
  View weights;  // [1, T, k], or absent for ones

  // Calls `visit(row)` for each of a token's slots that has an expert, in order.
  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_slot(int32_t token, Visitor visit) const {
    for (int32_t choice = 0; choice < top_k; ++choice) {
      const int32_t own = row(token, choice);
      if (own != kNoExpert) visit(own);
    }
  }

  template <bool kEarly = false>
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t row(int32_t token, int32_t choice) const {
    return load<kEarly>(rows + int64_t{token} * top_k + choice);
  }

  template <bool kEarly = false>
  [[nodiscard]] RAGTILE_HOST_DEVICE float weight(int32_t token, int32_t choice) const {
    if (!weights.present()) return 1;
    return visit_float(weights.dtype, [&]<class Number>(Number) {
      return load<kEarly>(weights.at<Number>(0, token, choice)).value();
    });
  }
};

// Copies each token to its rows.
struct Scatter {
  View tokens;
  View rows;
  Routing routing;

  [[nodiscard]] const View& extent() const { return tokens; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t column) const {
    float values[Vectors::kLength];
    Vectors::load(tokens, token, column, values);
    routing.for_each_slot(
        token, [&](int32_t row) { Vectors::store(rows.with_dense_rows(), row, column, values); });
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

// The quantizer for rows that have one scale each, or that a mask may leave out.
struct QuantizingConvert {
  View source_rows;
  BlockFp8View rows;
  Groups groups = {};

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
    routing.for_each_slot(token, [&](int32_t row) {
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
    routing.for_each_slot(token, visit);
  }
};

// Sums each token's rows, times their weights, in FP32 and in the order of its slots, and then a
// shared expert's. A GPU has kBatch rows in flight at once.
template <int kBatch, bool kEarly = false>
struct CombineInBatches {
  View tokens;
  View rows;
  Routing routing;
  View shared_rows = {};     // BF16, if there is a shared expert
  View shared_weights = {};  // [1, 1, T], or absent for ones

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
        sources[i] = first + i < routing.top_k ? routing.row<kEarly>(token, first + i) : kNoExpert;
      }
      float weights[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        weights[i] = routing.weight<kEarly>(token, min(first + i, routing.top_k - 1));
      }
      wait_for_rows();
      Vectors::load_each(rows.with_dense_rows(), sources, column,
                         [&](int slot, const auto& values) {
                           for (int i = 0; i < Vectors::kLength; ++i)
                             accumulators[i] = fmaf(weights[slot], values[i], accumulators[i]);
                         });
    }
    if (shared_rows.present()) {
      const float weight = shared_weights.present() ? load_float(shared_weights, 0, 0, token) : 1;
      float values[Vectors::kLength];
      Vectors::load(shared_rows, token, column, values);
      for (int i = 0; i < Vectors::kLength; ++i)
        accumulators[i] = fmaf(weight, values[i], accumulators[i]);
    }
    Vectors::store(tokens, token, column, accumulators);
  }
};

using Combine = CombineInBatches<4>;

// For few tokens, where latency is all. The routing must be final before the previous kernel lets
// this one start, and there must be at least one choice.
struct EarlyCombine : CombineInBatches<8, true> {
  static constexpr bool kGpuOnly = true;
};

}  // namespace ragtile
