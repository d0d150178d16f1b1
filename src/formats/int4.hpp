// INT4 in groups along K. A value is (code - zero) * scale.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Int4 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_UINT8;
  static constexpr int kPerByte = 2;
  static constexpr float kMax = 15;
  static constexpr float kQuotientLimit = 32;  // see Divider
  static constexpr uint8_t kSymmetricZero = 8;
  static constexpr float kRounder = 0x1p23F;  // adding this rounds to an integer

  // The nearest code, plus kRounder. `x` is not NaN.
  static RAGTILE_HOST_DEVICE float biased_code(float x) {
    return min(max(x, 0.0F), kMax) + kRounder;
  }
  static RAGTILE_HOST_DEVICE uint32_t encode(float x) {
    return bits_of(biased_code(x)) - bits_of(kRounder);
  }
  // Reads the low nibble.
  static RAGTILE_HOST_DEVICE float decode(uint32_t code) {
    return float_of(bits_of(kRounder) | (code & 15)) - kRounder;
  }
};

// How far a group's values reach on each side of zero. Both are magnitudes, or NaN.
struct Reach {
  float below;
  float above;

  // The reach of one value, as bits whose maximum keeps a NaN.
  static RAGTILE_HOST_DEVICE uint32_t bits_below(float x) {
    return bits_above(float_of(bits_of(x) ^ kFloatSign));
  }
  static RAGTILE_HOST_DEVICE uint32_t bits_above(float x) {
    return static_cast<uint32_t>(max(static_cast<int32_t>(bits_of(x)), 0));
  }
};

// A group's scale and zero point. They are stored apart, and the scale in any float type.
struct Int4Grid {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_BFLOAT16;  // of the scales that we make

  float scale;
  float zero;

  // The rule of compressed-tensors: the sixteen codes span the range, which is the amax on both
  // sides if it is symmetric.
  static RAGTILE_HOST_DEVICE Int4Grid spanning(Reach reach, bool symmetric) {
    const float amax = float_of(max(bits_of(reach.below), bits_of(reach.above)));
    const float half = symmetric ? amax : fmaf(reach.below, 0.5F, reach.above * 0.5F);
    const float scale =
        is_finite(amax) ? BFloat16::from(half / (Int4::kMax / 2)).value() : float_of(kFloatNan);
    if (symmetric || !can_divide_by(scale)) return {scale, Int4::kSymmetricZero};
    return {scale, Int4::biased_code(reach.below / scale) - Int4::kRounder};
  }
};

template <int kGroup>
struct Int4Groups {
  using Element = Int4;
  using Scale = Int4Grid;
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = kGroup;
  static constexpr bool kHasGlobalScale = false;

  static RAGTILE_HOST_DEVICE float effective_scale(Scale grid, ScaleContext) { return grid.scale; }
};

struct Int4_g32 : Int4Groups<32> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_INT4_G32;
  static constexpr const char* kName = "int4_g32";
};

struct Int4_g64 : Int4Groups<64> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_INT4_G64;
  static constexpr const char* kName = "int4_g64";
};

struct Int4_g128 : Int4Groups<128> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_INT4_G128;
  static constexpr const char* kName = "int4_g128";
};

}  // namespace ragtile::formats
