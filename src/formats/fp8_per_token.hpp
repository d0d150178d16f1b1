// Rows of E4M3 with one FP32 scale each, and how 4-bit weights are rounded to E4M3 for them. The
// rows are stored as fp8_1x128, with a stride of 0 between a row's scales.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Fp8PerToken {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_FP8_PER_TOKEN;
  static constexpr const char* kName = "fp8_per_token";

  // MXFP4 and INT4 are folded under a power of two for each k block of a row. This gives it from
  // the block's greatest exponent, in steps so coarse that a row's sums seldom need rescaling. One
  // step holds the scales from 2^-10 to 2^-2, which most trained weights have.
  static RAGTILE_HOST_DEVICE E8M0 top_exponent(E8M0 greatest) {
    const int top = min(max(((greatest.code + 3) | 7) - 3, 12), E8M0::kNan - 1);
    return {static_cast<uint8_t>(max(top, int{greatest.code}))};
  }

  // A code less its zero point is at most 15, so this leaves it within E4M3's range.
  static RAGTILE_HOST_DEVICE float int4_scale(float greatest_scale) {
    const auto exponent = static_cast<uint8_t>(bits_of(greatest_scale) >> kFloatMantissaBits);
    return top_exponent({exponent}).value() / 8;
  }

  // NVFP4's scales are in E4M3's range already.
  static constexpr float kNvfp4ShrunkBy = 8;

  // What a block's codes are multiplied by. NVIDIA's hardware has no negative scales either.
  static RAGTILE_HOST_DEVICE float nvfp4_factor(E4M3 scale) {
    return scale.value() < 0 ? float_of(kFloatNan) : fabsf(scale.value()) / kNvfp4ShrunkBy;
  }
};

template <class Rows>
concept IsPerToken = std::same_as<Rows, Fp8PerToken>;

}  // namespace ragtile::formats
