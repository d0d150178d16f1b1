// What a block format must say, and the rules that several formats share. Each has a header of its
// own, and one or more rows in table.cmake.
#pragma once

#include <concepts>

#include "formats/numbers.hpp"

namespace ragtile::formats {

struct ScaleContext {
  float global_scale = 1;  // NVFP4
  bool pow2 = false;       // block FP8
  bool symmetric = true;   // INT4
};

// How many scale codes on each side of the usual one a ScaleSearch tries.
struct SearchedCodes {
  int below;
  int above;
};

// A block is kBlockRows by kBlockColumns elements, which share one stored record of type Scale.
// An element decodes to its own value, less any zero point, times the block's effective scale.
template <class Type>
concept BlockFormat = requires(typename Type::Scale scale, ScaleContext context, uint32_t code) {
  { Type::kId } -> std::convertible_to<ragtile_format>;
  { Type::kName } -> std::convertible_to<const char*>;
  { Type::kBlockRows* Type::kBlockColumns* Type::Element::kPerByte } -> std::same_as<int>;
  { Type::kHasGlobalScale } -> std::convertible_to<bool>;
  { Type::Element::decode(code) } -> std::same_as<float>;
  { Type::effective_scale(scale, context) } -> std::same_as<float>;
};

template <class Format>
concept IsPlain = std::same_as<typename Format::Element, BFloat16>;

template <class Format>
concept HasZeroPoints = requires(typename Format::Scale scale) { scale.zero; };

template <class Format>
concept Searchable = HasZeroPoints<Format> || requires { Format::kSearchedCodes; };

// The bytes of `count` elements, and the elements in `bytes`.
template <class Format>
RAGTILE_HOST_DEVICE constexpr int bytes_of(int count) {
  if constexpr (IsPlain<Format>) {
    return count * int{sizeof(BFloat16)};
  } else {
    return (count + Format::Element::kPerByte - 1) / Format::Element::kPerByte;
  }
}

template <class Format>
RAGTILE_HOST_DEVICE constexpr int elements_in(int bytes) {
  return bytes * 2 / bytes_of<Format>(2);
}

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

// What a block's decoded elements are multiplied by. An infinite scale becomes NaN, so that it
// cannot pass for an overflow, which saturates.
template <class Format>
RAGTILE_HOST_DEVICE float decoding_scale(typename Format::Scale scale, ScaleContext context) {
  const float effective = Format::effective_scale(scale, context);
  return effective * 0 + effective;
}

template <class Format>
RAGTILE_HOST_DEVICE float less_zero_point(float value, typename Format::Scale scale) {
  if constexpr (HasZeroPoints<Format>) value -= scale.zero;
  return value;
}

// `amax` is NaN or infinity if the block holds one; the scale is then NaN.
template <class Format>
RAGTILE_HOST_DEVICE typename Format::Scale block_scale(float amax, ScaleContext context) {
  const float ideal = Format::ideal_scale(amax, context);
  return Format::Scale::from(is_finite(amax) ? ideal : float_of(kFloatNan));
}

// A block whose effective scale is zero or NaN gets the codes of zeros.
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
