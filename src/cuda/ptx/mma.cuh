// The warp-wide MMA. Its results have the bits of wgmma's, and the same layout within a warp.
#pragma once

#include <cstdint>

namespace ragtile::gpu::ptx {

// Adds a * b^T to four values, where `a` is 16 x 16 and `b` is 8 x 16.
__device__ __forceinline__ void mma_bf16(float* d, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace ragtile::gpu::ptx
