// BF16 weights, as they are. They have no scales, and only a GEMM takes them.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Plain {
  using Element = BFloat16;
  static constexpr ragtile_format kId = BFloat16::kId;
  static constexpr const char* kName = BFloat16::kName;
  static constexpr int kBlockRows = 1;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace ragtile::formats
