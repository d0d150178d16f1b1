// The product of two E4M3 fragments. A GPU without FP8 tensor cores widens them exactly to Float16.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu::sm80 {

#if __CUDA_ARCH__ >= 890

constexpr float kProductsShrunkBy = 1;

struct E4M3Word {
  uint32_t codes;

  static __device__ __forceinline__ E4M3Word of(uint32_t codes) { return {codes}; }
};

__device__ __forceinline__ void mma(float* d, const E4M3Word (&a)[4], const E4M3Word (&b)[2]) {
  ptx::mma_e4m3(d, {a[0].codes, a[1].codes, a[2].codes, a[3].codes}, {b[0].codes, b[1].codes});
}

#else

constexpr float kProductsShrunkBy = ptx::kWidenedShrunkBy * ptx::kWidenedShrunkBy;

struct E4M3Word {
  uint32_t low;
  uint32_t high;

  static __device__ __forceinline__ E4M3Word of(uint32_t codes) {
    return {ptx::widen_e4m3(codes, 0), ptx::widen_e4m3(codes, 1)};
  }
};

// The elements change places along K, but alike in both operands.
__device__ __forceinline__ void mma(float* d, const E4M3Word (&a)[4], const E4M3Word (&b)[2]) {
  ptx::mma_f16(d, {a[0].low, a[1].low, a[0].high, a[1].high}, {b[0].low, b[0].high});
  ptx::mma_f16(d, {a[2].low, a[3].low, a[2].high, a[3].high}, {b[1].low, b[1].high});
}

#endif

}  // namespace ragtile::gpu::sm80
