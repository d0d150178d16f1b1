// The layout of a transposed copy, in which each group's rows become a range of columns. A group
// starts on a multiple of 32 bytes and has scales of its own. Both positions follow from its index
// and first row, so no prefix sum is needed. Spare rows follow the last group as one more group.
#pragma once

#include "ops/gemm.hpp"

namespace ragtile {

// One sector of the L2. TMA would accept 16, but partial sectors are slow to write.
constexpr int kGroupAlignment = 32;

constexpr int64_t transposed_columns(int64_t rows, int64_t groups) {
  return rows + groups * kGroupAlignment;
}

constexpr int64_t transposed_k_blocks(int64_t rows, int64_t groups) {
  return rows / kBlockK + groups + 1;
}

// Unsigned, so that bad offsets wrap harmlessly.
RAGTILE_HOST_DEVICE uint32_t first_column(uint32_t group, uint32_t first_row) {
  return (first_row / kGroupAlignment + group) * kGroupAlignment;
}

RAGTILE_HOST_DEVICE uint32_t first_k_block(uint32_t group, uint32_t first_row) {
  return first_row / kBlockK + group;
}

// A band is the rows that become one k block of the copy. `columns` includes the zeros that follow
// the group's end. The bands of valid groups cover every row and every column once.
struct Band {
  int32_t k_block;
  int32_t row;
  int32_t rows;
  int32_t column;
  int32_t columns;
};

// A k-ary search tests kWays candidates at a time. `last` returns the last candidate that passes,
// and candidate 0 always does.
struct Bisection {
  static constexpr int kWays = 2;

  template <class Test>
  [[nodiscard]] int last(Test test) const {
    return test(1) ? 1 : 0;
  }
};

template <class Search = Bisection>
RAGTILE_HOST_DEVICE Band band_of(const Groups& groups, int32_t k_block, Search search = {}) {
  const auto cut = [](int32_t length) { return max(min(length, kBlockK), 0); };
  if (groups.kind == Groups::Kind::kWhole) {
    const int32_t row = k_block * kBlockK;
    return {k_block, row, cut(groups.total_rows - row), row, cut(groups.total_rows - row)};
  }
  // Bad offsets are forced into the matrix. Their bands mean nothing, but stay in bounds.
  const auto start_of = [&](int32_t group) {
    const int32_t row = group == 0             ? 0
                        : group > groups.count ? groups.total_rows
                                               : groups.number(group - 1);
    return max(min(row, groups.total_rows), 0);
  };
  int32_t stride = 1;
  while (stride * Search::kWays <= groups.count) stride *= Search::kWays;
  int32_t group = 0;
  for (; stride > 0; stride /= Search::kWays) {
    group += stride * search.last([&](int way) {
      const int32_t other = group + way * stride;
      return other <= groups.count &&
             first_k_block(other, start_of(other)) <= static_cast<uint32_t>(k_block);
    });
  }
  const RowRange rows{start_of(group), start_of(group + 1)};
  const auto done = static_cast<int32_t>(k_block - first_k_block(group, rows.begin)) * kBlockK;
  const auto column = static_cast<int32_t>(first_column(group, rows.begin)) + done;
  return {k_block, rows.begin + done, cut(rows.size() - done), column,
          cut(static_cast<int32_t>(first_column(group + 1, rows.end)) - column)};
}

}  // namespace ragtile
