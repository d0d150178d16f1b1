// Quantizing both ways: along the rows of a matrix and along its columns, one patch at a time.
#pragma once

#include "ops/transposed.hpp"

namespace ragtile {

// One band of a matrix's rows by 128 of its columns.
struct Patch {
  int32_t matrix;
  Band band;
  int32_t column;

  [[nodiscard]] RAGTILE_HOST_DEVICE View of(const View& view) const {
    return view.window(matrix, band.row, column, band.rows, kBlockK);
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE Patch moved_right(int32_t columns) const {
    return {matrix, band, column + columns};
  }
};

// The patches of a stack of matrices.
struct Patches {
  int32_t matrices;
  int32_t columns;
  Groups groups;                  // of each matrix
  bool skips_spare_rows = false;  // they hold nothing, so they count as zeros

  [[nodiscard]] int32_t bands() const {
    if (groups.kind == Groups::Kind::kWhole) return ceil_div(groups.total_rows, kBlockK);
    return static_cast<int32_t>(transposed_k_blocks(groups.total_rows, groups.count));
  }
  [[nodiscard]] int32_t across() const { return ceil_div(columns, kBlockK); }
  [[nodiscard]] bool empty() const { return matrices == 0 || columns == 0 || bands() == 0; }

  template <class Search = Bisection>
  [[nodiscard]] RAGTILE_HOST_DEVICE Band band(int32_t k_block, Search search = {}) const {
    Band band = band_of(groups, k_block, search);
    if (skips_spare_rows && band.row >= groups.first_spare_candidate()) band.rows = 0;
    return band;
  }
};

// A matrix and its transpose in block FP8. Either may be absent.
struct Fp8Copies {
  BlockFp8View straight;
  BlockFp8View transposed;
  bool pow2_scales = false;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool present() const {
    return straight.data.present() || transposed.data.present();
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View straight_output(const Patch& patch) const {
    return straight.window(patch.matrix, patch.band.row, patch.column, patch.band.rows, kBlockK,
                           patch.column / kBlockK);
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View transposed_output(const Patch& patch) const {
    return transposed.window(patch.matrix, patch.column, patch.band.column, kBlockK,
                             patch.band.columns, patch.band.k_block);
  }
};

// Reads `x` once, and makes both copies.
template <class Input>
struct BothWays {
  Input x;
  Patches patches;
  Fp8Copies copies;
  // If given, each row is this row of `x`, and only the transposed copy can be made.
  const int32_t* row_tokens = nullptr;

  [[nodiscard]] bool has_work() const { return !patches.empty(); }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t source_of(int32_t row) const {
    return row_tokens != nullptr ? row_tokens[row] : row;
  }
};

using BothWaysProblem = BothWays<View>;

// Makes only the transposed copy, of the values that `x` has in BF16.
using Requantize = BothWays<QuantizedView>;

}  // namespace ragtile
