// Checked tensors, in the one shape that the backends handle: a stack of matrices.
#pragma once

#include <ragtile/ragtile.h>

#include <optional>

#include "core/math.hpp"

namespace ragtile {

// TMA and vectorized accesses both need addresses that are multiples of this many bytes.
constexpr int kRowAlignment = 16;

RAGTILE_HOST_DEVICE constexpr int size_of(ragtile_dtype dtype) {
  if (dtype == RAGTILE_DTYPE_INT64) return 8;
  if (dtype == RAGTILE_DTYPE_FLOAT32 || dtype == RAGTILE_DTYPE_INT32) return 4;
  return dtype == RAGTILE_DTYPE_BFLOAT16 || dtype == RAGTILE_DTYPE_FLOAT16 ? 2 : 1;
}

// Strides count elements. An axis of size 1 gets a stride that satisfies every layout rule.
struct View {
  void* data = nullptr;
  ragtile_dtype dtype = RAGTILE_DTYPE_NONE;
  int32_t matrices = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  int64_t matrix_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool present() const { return dtype != RAGTILE_DTYPE_NONE; }
  [[nodiscard]] RAGTILE_HOST_DEVICE bool empty() const {
    return matrices == 0 || rows == 0 || columns == 0;
  }

  template <class Element>
  [[nodiscard]] RAGTILE_HOST_DEVICE Element* at(int64_t matrix, int64_t row, int64_t column) const {
    return static_cast<Element*>(data) + matrix * matrix_stride + row * row_stride +
           column * column_stride;
  }

  // The part of one matrix that starts at (row, column), clipped to the matrix's edges.
  [[nodiscard]] RAGTILE_HOST_DEVICE View window(int64_t matrix, int32_t row, int32_t column,
                                                int32_t most_rows, int32_t most_columns) const {
    const int64_t offset = matrix * matrix_stride + row * row_stride + column * column_stride;
    return {static_cast<char*>(data) + offset * size_of(dtype),
            dtype,
            1,
            max(min(rows - row, most_rows), 0),
            max(min(columns - column, most_columns), 0),
            0,
            row_stride,
            column_stride};
  }

  // For a view whose column stride is 1. Telling the compiler so frees dozens of a GPU's registers.
  [[nodiscard]] RAGTILE_HOST_DEVICE View with_dense_rows() const {
    return {data, dtype, matrices, rows, columns, matrix_stride, row_stride, 1};
  }

  [[nodiscard]] bool is_column_major() const { return row_stride == 1 && column_stride != 1; }

  [[nodiscard]] RAGTILE_HOST_DEVICE View transposed() const {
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

  // Whether every row is contiguous and starts on a multiple of kRowAlignment bytes.
  [[nodiscard]] bool has_aligned_rows() const {
    const auto starts = reinterpret_cast<uintptr_t>(data) |
                        static_cast<uintptr_t>((matrix_stride | row_stride) * size_of(dtype));
    return column_stride == 1 && starts % kRowAlignment == 0;
  }
};

// Whether every row of a contiguous view starts and ends on a multiple of kRowAlignment bytes.
RAGTILE_HOST_DEVICE bool has_whole_vectors(const View& view) {
  const int64_t row_bytes = int64_t{view.columns} * size_of(view.dtype);
  return (reinterpret_cast<uintptr_t>(view.data) | row_bytes) % kRowAlignment == 0;
}

}  // namespace ragtile
