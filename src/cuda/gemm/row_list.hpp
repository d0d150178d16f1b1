#pragma once

#include <cstdint>

namespace ragtile::gpu {

// Some rows of a matrix, whose numbers are in shared memory.
struct RowList {
  const int32_t* numbers;
  int32_t count;
};

}  // namespace ragtile::gpu
