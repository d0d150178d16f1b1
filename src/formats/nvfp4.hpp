// E2M1 with an E4M3 scale for each 16 elements, under an FP32 global scale.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;
  static constexpr ragtile_format kId = RAGTILE_FORMAT_NVFP4;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 16;
  static constexpr bool kHasGlobalScale = true;
  static constexpr SearchedCodes kSearchedCodes{2, 6};

  static RAGTILE_HOST_DEVICE float ideal_scale(float amax, ScaleContext context) {
    if (amax == 0) return 0;  // whatever the global scale, so that padding is always zero
    // Under a global scale of zero, every value would decode to zero.
    return amax / Element::kMax /
           (context.global_scale == 0 ? float_of(kFloatNan) : context.global_scale);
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

}  // namespace ragtile::formats
