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
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View in_straight(const BlockFp8View& copy) const {
    return copy.window(matrix, band.row, column, band.rows, kBlockK, column / kBlockK);
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View in_transposed(const BlockFp8View& copy) const {
    return copy.window(matrix, column, band.column, kBlockK, band.columns, band.k_block);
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
};

// Reads `x` once, and makes both copies.
struct BothWaysProblem {
  View x;
  Patches patches;
  Fp8Copies copies;

  [[nodiscard]] bool has_work() const { return !patches.empty(); }
};

// Makes only the transposed copy, from rows that may be gathered.
template <class Input>
struct Transpose {
  Input x;
  Patches patches;
  BlockFp8View out;
  const int32_t* row_tokens = nullptr;  // if given, each row is this row of `x`

  [[nodiscard]] bool has_work() const { return !patches.empty(); }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t source_of(int32_t row) const {
    return row_tokens != nullptr ? row_tokens[row] : row;
  }
};

// `x` is one matrix of BF16, with aligned rows.
using PlainTranspose = Transpose<View>;

// It quantizes the values that `x` has in BF16.
using Requantize = Transpose<QuantizedView>;

}  // namespace ragtile
