#pragma once

namespace ragtile::gpu::ptx {

// One instruction each, and far finer than the BF16 that an activation is rounded to.
struct ApproximateMath {
  static __device__ __forceinline__ float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  static __device__ __forceinline__ float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

}  // namespace ragtile::gpu::ptx
