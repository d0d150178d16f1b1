// The block formats. Each names its block, its element and scale types, and two rules: the scale
// for a block's largest magnitude, and the step, by which elements are divided and multiplied.
#pragma once

#include "formats/numbers.hpp"

namespace ragtile::formats {

struct ScaleContext {
  float global_scale = 1;  // NVFP4
  bool pow2 = false;       // block FP8
};

template <int kRows>
struct BlockFp8 {
  using Element = E4M3;
  using Scale = Float32;
  static constexpr int kBlockRows = kRows;
  static constexpr int kBlockColumns = 128;

  static RAGTILE_SHARED float ideal_scale(float largest, ScaleContext context) {
    const float scale = greater(largest / Element::kLargest, 0x1p-126F);
    return context.pow2 ? E8M0::from(scale).value() : scale;
  }
  static RAGTILE_SHARED float step(Scale scale, ScaleContext) { return scale.value(); }
};

template <class ElementType>
struct Microscaled {
  using Element = ElementType;
  using Scale = E8M0;
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 32;

  static RAGTILE_SHARED float ideal_scale(float largest, ScaleContext) {
    return largest / Element::kLargest;
  }
  static RAGTILE_SHARED float step(Scale scale, ScaleContext) { return scale.value(); }
  // Exactly 1 / step, so multiplying by it is dividing.
  static RAGTILE_SHARED float inverse_step(Scale scale) {
    return power_of_two(kFloatBias - scale.code);
  }
};

struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 16;

  static RAGTILE_SHARED float ideal_scale(float largest, ScaleContext context) {
    if (largest == 0) return 0;  // whatever the global scale, so that padding is always zero
    return largest / Element::kLargest / context.global_scale;
  }
  static RAGTILE_SHARED float step(Scale scale, ScaleContext context) {
    return scale.value() * context.global_scale;
  }
  static RAGTILE_SHARED float default_global_scale(float largest_finite) {
    const float scale = largest_finite / (Element::kLargest * Scale::kLargest);
    return scale == 0 ? 1 : scale;
  }
};

using Fp8Rows = BlockFp8<1>;
using Fp8Squares = BlockFp8<128>;
using Mxfp8 = Microscaled<E4M3>;
using Mxfp4 = Microscaled<E2M1>;

// `largest` is NaN or infinity if the block holds one; the scale is then NaN.
template <class Format>
RAGTILE_SHARED typename Format::Scale block_scale(float largest, ScaleContext context) {
  const float ideal = Format::ideal_scale(largest, context);
  return Format::Scale::from(is_finite(largest) ? ideal : float_of(kFloatNan));
}

// A block whose step is zero or NaN gets zero codes.
RAGTILE_SHARED bool can_divide_by(float step) { return fabsf(step) > 0; }

RAGTILE_SHARED uint32_t finite_magnitude_bits(float value) {
  return is_finite(value) ? magnitude_bits(value) : 0;
}

// The scale layout of cuBLAS: tiles of 128 rows by 4 columns, each 512 contiguous bytes.
struct Swizzle {
  static constexpr int kTileRows = 128;
  static constexpr int kTileColumns = 4;

  static RAGTILE_SHARED int64_t offset(uint32_t row, uint32_t column, uint32_t padded_columns) {
    const int64_t tile_row_start = int64_t{row - row % kTileRows} * padded_columns;
    const uint32_t in_tile = row % 32 * 16 + row % kTileRows / 32 * 4 + column % kTileColumns;
    return tile_row_start + int64_t{column - column % kTileColumns} * kTileRows + in_tile;
  }
};

}  // namespace ragtile::formats
