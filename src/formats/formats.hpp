// The block formats. Each names its block, its element and scale types, and two rules: the scale
// for a block's amax, and the effective scale, by which elements are divided and multiplied.
#pragma once

#include "formats/numbers.hpp"

namespace ragtile::formats {

struct ScaleContext {
  float global_scale = 1;  // NVFP4
  bool pow2 = false;       // block FP8
};

// How many scale codes on each side of the usual one a ScaleSearch tries.
struct SearchedCodes {
  int below;
  int above;
};

template <class Format>
concept Searchable = requires { Format::kSearchedCodes; };

template <int kRows>
struct BlockFp8 {
  using Element = E4M3;
  using Scale = Float32;
  static constexpr int kBlockRows = kRows;
  static constexpr int kBlockColumns = 128;
  static constexpr bool kHasGlobalScale = false;

  static RAGTILE_HOST_DEVICE float ideal_scale(float amax, ScaleContext context) {
    const float scale = max(amax / Element::kMax, 0x1p-126F);
    return context.pow2 ? E8M0::from(scale).value() : scale;
  }
  static RAGTILE_HOST_DEVICE float effective_scale(Scale scale, ScaleContext) {
    return scale.value();
  }
};

template <class ElementType>
struct Microscaled {
  using Element = ElementType;
  using Scale = E8M0;
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 32;
  static constexpr bool kHasGlobalScale = false;

  static RAGTILE_HOST_DEVICE float ideal_scale(float amax, ScaleContext) {
    return amax / Element::kMax;
  }
  static RAGTILE_HOST_DEVICE float effective_scale(Scale scale, ScaleContext) {
    return scale.value();
  }
  // This reciprocal is exact, so a multiplication can replace the division.
  static RAGTILE_HOST_DEVICE float inverse_scale(Scale scale) {
    return power_of_two(kFloatBias - scale.code);
  }
};

struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 16;
  static constexpr bool kHasGlobalScale = true;
  static constexpr SearchedCodes kSearchedCodes{2, 6};

  static RAGTILE_HOST_DEVICE float ideal_scale(float amax, ScaleContext context) {
    if (amax == 0) return 0;  // whatever the global scale, so that padding is always zero
    return amax / Element::kMax / context.global_scale;
  }
  static RAGTILE_HOST_DEVICE float effective_scale(Scale scale, ScaleContext context) {
    return scale.value() * context.global_scale;
  }
  // For a search, the greatest usual scale is 256, which leaves room for the codes above it.
  static RAGTILE_HOST_DEVICE float default_global_scale(float finite_amax, bool for_search) {
    const float scale = finite_amax / (Element::kMax * (for_search ? 256 : Scale::kMax));
    return scale == 0 ? 1 : scale;
  }
};

using Fp8_1x128 = BlockFp8<1>;
using Fp8_128x128 = BlockFp8<128>;
using Mxfp8 = Microscaled<E4M3>;

struct Mxfp4 : Microscaled<E2M1> {
  static constexpr SearchedCodes kSearchedCodes{1, 0};
};

// `amax` is NaN or infinity if the block holds one; the scale is then NaN.
template <class Format>
RAGTILE_HOST_DEVICE typename Format::Scale block_scale(float amax, ScaleContext context) {
  const float ideal = Format::ideal_scale(amax, context);
  return Format::Scale::from(is_finite(amax) ? ideal : float_of(kFloatNan));
}

// A block whose effective scale is zero or NaN gets zero codes.
RAGTILE_HOST_DEVICE bool can_divide_by(float effective_scale) { return fabsf(effective_scale) > 0; }

RAGTILE_HOST_DEVICE uint32_t finite_magnitude_bits(float value) {
  return is_finite(value) ? magnitude_bits(value) : 0;
}

// The scale layout of cuBLAS: tiles of 128 rows by 4 columns, each 512 contiguous bytes.
struct Swizzle {
  static constexpr int kTileRows = 128;
  static constexpr int kTileColumns = 4;

  static RAGTILE_HOST_DEVICE int64_t offset(uint32_t row, uint32_t column,
                                            uint32_t padded_columns) {
    const int64_t tile_row_start = int64_t{row - row % kTileRows} * padded_columns;
    const uint32_t in_tile = row % 32 * 16 + row % kTileRows / 32 * 4 + column % kTileColumns;
    return tile_row_start + int64_t{column - column % kTileColumns} * kTileRows + in_tile;
  }
};

}  // namespace ragtile::formats
