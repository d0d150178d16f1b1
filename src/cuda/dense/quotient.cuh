#pragma once

#include "cuda/ptx/math.cuh"

namespace ragtile::gpu {

// Exact for numbers of up to a few thousand, in a fifth of an integer division's instructions.
__device__ __forceinline__ uint32_t small_quotient(uint32_t dividend, uint32_t divisor) {
  return static_cast<uint32_t>((static_cast<float>(dividend) + 0.5F) *
                               ptx::ApproximateMath::reciprocal(static_cast<float>(divisor)));
}

}  // namespace ragtile::gpu
