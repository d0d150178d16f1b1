#pragma once

#include "core/math.hpp"

namespace ragtile {

// A fused kernel takes gate and up rows in turn, however they are stored. This maps the order in
// which it takes the rows to the order in which they are stored.
struct Interleaving {
  int32_t first_up_row = 0;  // 0 if the two orders are the same

  // The stored matrix is this many runs of rows, from which the kernel takes in turn.
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t runs() const { return first_up_row == 0 ? 1 : 2; }

  [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t place_in_run(uint32_t row) const {
    return first_up_row == 0 ? row : row / 2;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t stored_row(uint32_t row) const {
    return place_in_run(row) + row % 2 * first_up_row;
  }
};

}  // namespace ragtile
