// Checked tensors, in the one shape that the backends handle: a stack of matrices.
#pragma once

#include <ragtile/ragtile.h>

#include <optional>
#include <type_traits>

#include "formats/formats.hpp"

namespace ragtile::plan {

// The bulk copy engine and vector accesses both want addresses that are multiples of this.
constexpr int kAlignment = 16;

RAGTILE_SHARED constexpr int size_of(ragtile_dtype dtype) {
  if (dtype == RAGTILE_DTYPE_INT64) return 8;
  if (dtype == RAGTILE_DTYPE_FLOAT32 || dtype == RAGTILE_DTYPE_INT32) return 4;
  return dtype == RAGTILE_DTYPE_BFLOAT16 || dtype == RAGTILE_DTYPE_FLOAT16 ? 2 : 1;
}

// Strides count elements. An axis of one element has a stride that breaks no rule.
struct View {
  void* data = nullptr;
  ragtile_dtype dtype = RAGTILE_DTYPE_NONE;
  int32_t matrices = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  int64_t matrix_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard]] RAGTILE_SHARED bool present() const { return dtype != RAGTILE_DTYPE_NONE; }
  [[nodiscard]] RAGTILE_SHARED bool empty() const {
    return matrices == 0 || rows == 0 || columns == 0;
  }

  template <class Element>
  [[nodiscard]] RAGTILE_SHARED Element* at(int64_t matrix, int64_t row, int64_t column) const {
    return static_cast<Element*>(data) + matrix * matrix_stride + row * row_stride +
           column * column_stride;
  }

  // The part of one matrix that starts at a place and is at most this large.
  [[nodiscard]] RAGTILE_SHARED View window(int64_t matrix, int32_t row, int32_t column,
                                           int32_t most_rows, int32_t most_columns) const {
    const int64_t offset = matrix * matrix_stride + row * row_stride + column * column_stride;
    return {static_cast<char*>(data) + offset * size_of(dtype),
            dtype,
            1,
            greater(lesser(rows - row, most_rows), 0),
            greater(lesser(columns - column, most_columns), 0),
            0,
            row_stride,
            column_stride};
  }

  // For a view whose column stride is 1. Telling the compiler so frees dozens of a GPU's registers.
  [[nodiscard]] RAGTILE_SHARED View with_dense_rows() const {
    return {data, dtype, matrices, rows, columns, matrix_stride, row_stride, 1};
  }

  [[nodiscard]] View transposed() const {
    return {data, dtype, matrices, columns, rows, matrix_stride, column_stride, row_stride};
  }

  // The rows of all matrices as one matrix, if they are evenly spaced and not too many.
  [[nodiscard]] std::optional<View> as_one_matrix() const {
    const int64_t all_rows = int64_t{matrices} * rows;
    const int64_t spacing = rows == 1 ? matrix_stride : row_stride;
    const bool even = empty() || matrices == 1 || matrix_stride == rows * spacing;
    if (!even || all_rows > RAGTILE_MAX_ROWS) return std::nullopt;
    return View{data, dtype, 1, static_cast<int32_t>(all_rows), columns, 0, spacing, column_stride};
  }

  // Whether every row is contiguous and starts on a multiple of kAlignment bytes.
  [[nodiscard]] bool has_aligned_rows() const {
    const auto starts = reinterpret_cast<uintptr_t>(data) |
                        static_cast<uintptr_t>((matrix_stride | row_stride) * size_of(dtype));
    return column_stride == 1 && starts % kAlignment == 0;
  }
};

// Absent if its data is.
struct BlockFp8View {
  View data;
  View scales;
  bool squares = false;  // one scale serves 128 rows, not one

  // At most 128 by 128 elements, whose scales are in column `slice`.
  [[nodiscard]] RAGTILE_SHARED BlockFp8View window(int64_t matrix, int32_t row, int32_t column,
                                                   int32_t rows, int32_t columns,
                                                   int32_t slice) const {
    const int32_t scale_row = squares ? row / formats::Fp8Squares::kBlockRows : row;
    return {data.window(matrix, row, column, rows, columns),
            scales.window(matrix, scale_row, slice, squares ? 1 : rows, 1), squares};
  }
};

struct QuantizedView {
  ragtile_format format;
  int32_t columns;  // elements in a row; `data.columns` counts bytes
  View data;
  View scales;
  View global_scale;  // one row; a column stride of 0 gives every matrix the same value
  bool swizzled;
  bool high_first;

  template <class Format, class Scale = typename Format::Scale>
  [[nodiscard]] RAGTILE_SHARED Scale* scale_at(uint32_t matrix, uint32_t block_row,
                                               uint32_t block_column) const {
    if (sizeof(Scale) > 1 || !swizzled) return scales.at<Scale>(matrix, block_row, block_column);
    return scales.at<Scale>(matrix, 0, 0) +
           formats::Swizzle::offset(block_row, block_column, scales.columns);
  }

  template <class Format>
  [[nodiscard]] RAGTILE_SHARED formats::ScaleContext context(uint32_t matrix,
                                                             bool pow2 = false) const {
    constexpr bool kHasGlobalScale = std::is_same_v<Format, formats::Nvfp4>;
    return {kHasGlobalScale ? *global_scale.at<float>(0, 0, matrix) : 1, pow2};
  }
};

}  // namespace ragtile::plan
