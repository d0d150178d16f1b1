// The product of two E4M3 fragments. A GPU without FP8 tensor cores widens them exactly to Float16.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu::sm80 {

#if __CUDA_ARCH__ >= 890

constexpr float kProductsShrunkBy = 1;
using ptx::mma_e4m3;

#else

constexpr float kProductsShrunkBy = ptx::kWidenedShrunkBy * ptx::kWidenedShrunkBy;

// The elements change places along K, but alike in both operands. The compiler widens an operand
// once for all its uses.
__device__ __forceinline__ void mma_e4m3(float* d, uint4 a, uint2 b) {
  const auto half_depth = [d](uint32_t upper, uint32_t lower, uint32_t other) {
    using ptx::widen_e4m3;
    ptx::mma_f16(
        d, {widen_e4m3(upper, 0), widen_e4m3(lower, 0), widen_e4m3(upper, 1), widen_e4m3(lower, 1)},
        {widen_e4m3(other, 0), widen_e4m3(other, 1)});
  };
  half_depth(a.x, a.y, b.x);
  half_depth(a.z, a.w, b.y);
}

#endif

}  // namespace ragtile::gpu::sm80
