// E4M3 with an FP32 scale for each square of 128 by 128 elements.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Fp8_128x128 : BlockFp8<128> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_FP8_128X128;
  static constexpr const char* kName = "fp8_128x128";
};

}  // namespace ragtile::formats
