// Which TMA boxes move a ragged number of rows, when each descriptor has a fixed box height.
#pragma once

#include "core/math.hpp"

namespace ragtile {

// Descriptors for one tensor, one for each power-of-two box height from kLeast to kMost.
template <int kLeast, int kMost>
struct DescriptorPool {
  static constexpr int kSize = __builtin_ctz(kMost / kLeast) + 1;

  static RAGTILE_HOST_DEVICE constexpr int height(int entry) { return kLeast << entry; }
  static RAGTILE_HOST_DEVICE int tallest_within(int rows) { return floor_log2(rows / kLeast); }
  static RAGTILE_HOST_DEVICE int shortest_covering(int rows) {
    return rows <= kLeast ? 0 : tallest_within(rows - 1) + 1;
  }
};

// The two-phase store: one box at row 0 and, unless that covers all rows, the same box again ending
// at the last row. Where they overlap they write the same values.
struct StorePlan {
  int entry;
  int second_row;  // 0 if there is no second box
};

template <class Pool>
RAGTILE_HOST_DEVICE StorePlan plan_store(int rows) {
  const int entry = Pool::tallest_within(rows);
  return {entry, rows - Pool::height(entry)};
}

}  // namespace ragtile
