// Checked quantized tensors.
#pragma once

#include "core/view.hpp"
#include "formats/fp8_128x128.hpp"
#include "formats/fp8_1x128.hpp"
#include "formats/int4.hpp"

namespace ragtile {

// `view` has passed Argument::require_float.
RAGTILE_HOST_DEVICE float load_float(const View& view, int64_t matrix, int64_t row,
                                     int64_t column) {
  return visit_float(view.dtype, [&]<class Number>(Number) {
    return view.at<Number>(matrix, row, column)->value();
  });
}

// Whether all k blocks of a row share their scale.
RAGTILE_HOST_DEVICE bool is_one_for_each_row(const View& scales) {
  return scales.columns == 1 || scales.column_stride == 0;
}

// It is absent if its data is absent.
struct BlockFp8View {
  View data;
  View scales;
  bool is_128x128 = false;  // otherwise the blocks are 1 x 128

  // For an output. A row of one k block is quantized alike either way.
  [[nodiscard]] bool is_per_token() const { return scales.present() && scales.column_stride == 0; }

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
  int32_t columns;  // elements in a row
  View data;        // as bytes, even for plain weights
  View scales;
  View global_scale;  // [1, rows, matrices]; a stride of 0 gives them all the same value
  bool swizzled;
  bool high_first;
  View zero_points;  // absent if they are symmetric

  // `values` is BF16. Only a GEMM reads the result, so its rows will have to be contiguous.
  static QuantizedView plain(const View& values) {
    constexpr int kSize = sizeof(formats::BFloat16);
    return {RAGTILE_FORMAT_BFLOAT16,
            values.columns,
            {values.data, RAGTILE_DTYPE_UINT8, values.matrices, values.rows, values.columns * kSize,
             values.matrix_stride * kSize, values.row_stride * kSize, 1}};
  }

  template <class Format, class Scale = typename Format::Scale>
  [[nodiscard]] RAGTILE_HOST_DEVICE Scale* scale_at(uint32_t matrix, uint32_t block_row,
                                                    uint32_t block_column) const {
    if (sizeof(Scale) > 1 || !swizzled) return scales.at<Scale>(matrix, block_row, block_column);
    return scales.at<Scale>(matrix, 0, 0) +
           formats::Swizzle::offset(block_row, block_column, scales.columns);
  }

  // Where a scale is stored, whatever its type.
  template <class Format>
  [[nodiscard]] RAGTILE_HOST_DEVICE const uint8_t* record_at(uint32_t matrix, uint32_t row,
                                                             uint32_t column) const {
    if constexpr (formats::HasZeroPoints<Format>) {
      const auto* const first = static_cast<const uint8_t*>(scales.data);
      return first + (scales.at<uint8_t>(matrix, row, column) - first) *
                         (scales.dtype == RAGTILE_DTYPE_FLOAT32 ? 4 : 2);
    } else {
      return reinterpret_cast<const uint8_t*>(scale_at<Format>(matrix, row, column));
    }
  }

  template <class Format>
  [[nodiscard]] RAGTILE_HOST_DEVICE typename Format::Scale load_scale(uint32_t matrix, uint32_t row,
                                                                      uint32_t column) const {
    if constexpr (formats::HasZeroPoints<Format>) {
      const uint8_t zero = zero_points.present() ? *zero_points.at<uint8_t>(matrix, row, column)
                                                 : Format::Element::kSymmetricZero;
      return {load_float(scales, matrix, row, column), static_cast<float>(zero)};
    } else {
      return *scale_at<Format>(matrix, row, column);
    }
  }

  template <class Format>
  RAGTILE_HOST_DEVICE void store_scale(uint32_t matrix, uint32_t row, uint32_t column,
                                       typename Format::Scale scale) const {
    if constexpr (formats::HasZeroPoints<Format>) {
      *scales.at<formats::BFloat16>(matrix, row, column) = formats::BFloat16::from(scale.scale);
      if (zero_points.present())
        *zero_points.at<uint8_t>(matrix, row, column) = static_cast<uint8_t>(scale.zero);
    } else {
      *scale_at<Format>(matrix, row, column) = scale;
    }
  }

  template <class Format>
  [[nodiscard]] RAGTILE_HOST_DEVICE formats::ScaleContext context(uint32_t matrix, uint32_t row = 0,
                                                                  bool pow2 = false) const {
    return {Format::kHasGlobalScale ? *global_scale.at<float>(0, row, matrix) : 1, pow2,
            !zero_points.present()};
  }

  // FP8 weights whose scales do not change along K have one for each output channel, which can be
  // applied after the sum. They are given as [1, matrices, rows], like a bias; otherwise absent.
  [[nodiscard]] View channel_scales() const {
    if (format != RAGTILE_FORMAT_FP8_1X128 || scales.columns == 0) return {};
    if (!is_one_for_each_row(scales)) return {};
    return {scales.data,          scales.dtype,     1, scales.matrices, scales.rows, 0,
            scales.matrix_stride, scales.row_stride};
  }
};

}  // namespace ragtile
