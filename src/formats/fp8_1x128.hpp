// E4M3 with an FP32 scale for each 128 elements of a row.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Fp8_1x128 : BlockFp8<1> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_FP8_1X128;
  static constexpr const char* kName = "fp8_1x128";
};

}  // namespace ragtile::formats
