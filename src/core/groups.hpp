#pragma once

#include "core/math.hpp"

namespace ragtile {

struct RowRange {
  int32_t begin;
  int32_t end;

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t size() const { return end - begin; }
};

// Which rows belong to which group. `numbers` is the caller's `offs` or `counts`, and stays on the
// tensors' device.
struct Groups {
  enum class Kind : int32_t {
    kWhole,   // one group has every row
    kEnds,    // groups lie back to back; each number is an end row
    kCounts,  // group g starts at g * capacity; each number is a row count
  };

  Kind kind = Kind::kWhole;
  int32_t count = 1;
  int32_t total_rows = 0;
  int32_t capacity = 0;
  const int32_t* numbers = nullptr;
  int64_t stride = 1;
  // If given, which matrix of the weights and row of the bias each group that has rows uses.
  const int32_t* matrices = nullptr;

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t matrix_of(int32_t group) const {
    return matrices == nullptr ? group : load<true>(matrices + group);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t number(int32_t group) const {
    return numbers[group * stride];
  }

  // Without branches, so that the loads for several groups can be in flight together.
  [[nodiscard]] RAGTILE_HOST_DEVICE RowRange rows(int32_t group) const {
    const uint32_t own = kind == Kind::kWhole ? total_rows : number(group);
    const uint32_t previous = kind == Kind::kEnds && group > 0 ? number(group - 1) : 0;
    const uint32_t base = kind == Kind::kCounts ? group * capacity : 0;
    // Unsigned, so that a bad count wraps harmlessly.
    return {static_cast<int32_t>(base + previous), static_cast<int32_t>(base + own)};
  }

  // Until every group is known to be valid, only this and `rows` are safe to call.
  [[nodiscard]] RAGTILE_HOST_DEVICE bool is_valid(int32_t group) const {
    const auto [begin, end] = rows(group);
    const int32_t limit = kind == Kind::kCounts ? begin + capacity : total_rows;
    return 0 <= begin && begin <= end && end <= limit;
  }

  // For groups that lie back to back, and a row that one of them has.
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t group_of(int32_t row) const {
    int32_t first = 0;
    for (int32_t last = count - 1; first < last;) {
      const int32_t middle = (first + last) / 2;
      row < number(middle) ? last = middle : first = middle + 1;
    }
    return first;
  }

  // A spare row belongs to no group. No row before the returned one is spare.
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t first_spare_candidate() const {
    return count == 0 || kind == Kind::kCounts ? 0 : rows(count - 1).end;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE bool is_spare(int32_t candidate) const {
    return kind != Kind::kCounts || candidate % capacity >= number(candidate / capacity);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE bool is_past_count(int32_t row) const {
    return kind == Kind::kCounts && is_spare(row);
  }

  // The most row tiles that any valid group sizes can give.
  [[nodiscard]] int64_t most_row_tiles(int tile_rows) const {
    const int64_t filled = min(count, total_rows);
    return filled + (total_rows - filled) / tile_rows;
  }
};

// A stack of matrices, seen as groups that each count their rows from zero.
struct Matrices {
  int32_t count;
  int32_t rows_each;

  [[nodiscard]] RAGTILE_HOST_DEVICE RowRange rows(int32_t) const { return {0, rows_each}; }
  static RAGTILE_HOST_DEVICE int32_t matrix_of(int32_t group) { return group; }

  [[nodiscard]] int64_t most_row_tiles(int tile_rows) const {
    return int64_t{count} * ceil_div(rows_each, tile_rows);
  }
};

}  // namespace ragtile
