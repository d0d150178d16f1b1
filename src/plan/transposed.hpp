// Where each group's rows lie in a transposed copy. A group starts on a multiple of 32 bytes and
// has scales of its own, and both places follow from its first row alone, so nothing is scanned.
// Spare rows follow the last group as one more.
#pragma once

#include "plan/groups.hpp"
#include "plan/views.hpp"

namespace ragtile::plan {

// Both operands of a GEMM have one scale for each slice of this many elements along K.
constexpr int kSliceDepth = formats::Fp8Rows::kBlockColumns;

// One sector of the L2. The copy engine would take 16, but partial sectors are slow to write.
constexpr int kGroupAlignment = 32;

constexpr int64_t transposed_columns(int64_t rows, int64_t groups) {
  return rows + groups * kGroupAlignment;
}

constexpr int64_t transposed_slices(int64_t rows, int64_t groups) {
  return rows / kSliceDepth + groups + 1;
}

// Unsigned, so that bad offsets wrap harmlessly.
RAGTILE_SHARED uint32_t first_column(uint32_t group, uint32_t first_row) {
  return (first_row / kGroupAlignment + group) * kGroupAlignment;
}

RAGTILE_SHARED uint32_t first_slice(uint32_t group, uint32_t first_row) {
  return first_row / kSliceDepth + group;
}

// The rows that become one slice of the copy, and the columns that they and the zeros after them
// fill. The bands of valid groups cover every row and every column once.
struct Band {
  int32_t slice;
  int32_t row;
  int32_t rows;
  int32_t column;
  int32_t columns;
};

// A search tries kWays places at a time, and `last` gives the last that passes. The first always
// does.
struct Bisection {
  static constexpr int kWays = 2;

  template <class Test>
  [[nodiscard]] int last(Test test) const {
    return test(1) ? 1 : 0;
  }
};

template <class Search = Bisection>
RAGTILE_SHARED Band band_of(const Groups& groups, int32_t slice, Search search = {}) {
  const auto cut = [](int32_t length) { return greater(lesser(length, kSliceDepth), 0); };
  if (groups.kind == Groups::Kind::kWhole) {
    const int32_t row = slice * kSliceDepth;
    return {slice, row, cut(groups.total_rows - row), row, cut(groups.total_rows - row)};
  }
  // Bad offsets are forced into the matrix. Their bands mean nothing, but stay in bounds.
  const auto start_of = [&](int32_t group) {
    const int32_t row = group == 0             ? 0
                        : group > groups.count ? groups.total_rows
                                               : groups.number(group - 1);
    return greater(lesser(row, groups.total_rows), 0);
  };
  int32_t stride = 1;
  while (stride * Search::kWays <= groups.count) stride *= Search::kWays;
  int32_t group = 0;
  for (; stride > 0; stride /= Search::kWays) {
    group += stride * search.last([&](int way) {
      const int32_t other = group + way * stride;
      return other <= groups.count &&
             first_slice(other, start_of(other)) <= static_cast<uint32_t>(slice);
    });
  }
  const RowRange rows{start_of(group), start_of(group + 1)};
  const auto done = static_cast<int32_t>(slice - first_slice(group, rows.begin)) * kSliceDepth;
  const auto column = static_cast<int32_t>(first_column(group, rows.begin)) + done;
  return {slice, rows.begin + done, cut(rows.size() - done), column,
          cut(static_cast<int32_t>(first_column(group + 1, rows.end)) - column)};
}

}  // namespace ragtile::plan
