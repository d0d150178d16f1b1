// E2M1 with a power of two for each 32 elements.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Mxfp4 : Microscaled<E2M1> {
  static constexpr ragtile_format kId = RAGTILE_FORMAT_MXFP4;
  static constexpr const char* kName = "mxfp4";
  static constexpr SearchedCodes kSearchedCodes{1, 0};
};

}  // namespace ragtile::formats
