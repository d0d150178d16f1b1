#pragma once

#include "cuda/ptx/threads.cuh"

namespace ragtile::gpu {

// The sum of this lane's value and those of the lanes before it.
__device__ __forceinline__ uint32_t warp_inclusive_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (ptx::lane() >= distance) value += earlier;
  }
  return value;
}

}  // namespace ragtile::gpu
