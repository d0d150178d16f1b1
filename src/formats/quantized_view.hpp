// Checked quantized tensors.
#pragma once

#include "core/view.hpp"
#include "formats/fp8_128x128.hpp"
#include "formats/fp8_1x128.hpp"

namespace ragtile {

// It is absent if its data is absent.
struct BlockFp8View {
  View data;
  View scales;
  bool is_128x128 = false;  // otherwise the blocks are 1 x 128

  // At most 128 by 128 elements, whose scales are in column `k_block`.
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View window(int64_t matrix, int32_t row, int32_t column,
                                                        int32_t rows, int32_t columns,
                                                        int32_t k_block) const {
    const int32_t scale_row = is_128x128 ? row / formats::Fp8_128x128::kBlockRows : row;
    return {data.window(matrix, row, column, rows, columns),
            scales.window(matrix, scale_row, k_block, is_128x128 ? 1 : rows, 1), is_128x128};
  }
};

struct QuantizedView {
  ragtile_format format;
  int32_t columns;  // elements in a row; `data.columns` counts bytes
  View data;
  View scales;
  View global_scale;  // [1, rows, matrices]; a stride of 0 gives them all the same value
  bool swizzled;
  bool high_first;

  template <class Format, class Scale = typename Format::Scale>
  [[nodiscard]] RAGTILE_HOST_DEVICE Scale* scale_at(uint32_t matrix, uint32_t block_row,
                                                    uint32_t block_column) const {
    if (sizeof(Scale) > 1 || !swizzled) return scales.at<Scale>(matrix, block_row, block_column);
    return scales.at<Scale>(matrix, 0, 0) +
           formats::Swizzle::offset(block_row, block_column, scales.columns);
  }

  template <class Format>
  [[nodiscard]] RAGTILE_HOST_DEVICE formats::ScaleContext context(uint32_t matrix, uint32_t row = 0,
                                                                  bool pow2 = false) const {
    return {Format::kHasGlobalScale ? *global_scale.at<float>(0, row, matrix) : 1, pow2};
  }

  // FP8 weights whose scales do not change along K have one for each output channel, which can be
  // applied after the sum. They are given as [1, matrices, rows], like a bias; otherwise absent.
  [[nodiscard]] View channel_scales() const {
    if (format != RAGTILE_FORMAT_FP8_1X128 || scales.columns == 0) return {};
    if (scales.columns > 1 && scales.column_stride != 0) return {};
    return {scales.data,          scales.dtype,     1, scales.matrices, scales.rows, 0,
            scales.matrix_stride, scales.row_stride};
  }
};

}  // namespace ragtile
