// E4M3 with a power of two for each 32 elements.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Mxfp8 : Microscaled<E4M3> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_MXFP8;
  static constexpr const char* kName = "mxfp8";
};

}  // namespace ragtile::formats
