// Hopper's warpgroup matrix multiply, for E4M3.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu::ptx {

constexpr int kWgmmaDepth = 32;

// One thread's part of a result with 64 rows. In its warp's 16 rows, value 4i + 2h + j is at row
// lane / 4 + 8h and column 8i + 2 (lane % 4) + j.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];
};

// A K-major operand in shared memory, with rows of 128 bytes in the 128-byte swizzle.
class SharedOperand {
 public:
  __device__ explicit SharedOperand(const void* tile)
      : start_(shared_address(tile) >> 4 & 0x3FFF) {}

  [[nodiscard]] __device__ SharedOperand after(uint32_t steps, uint32_t bytes) const {
    SharedOperand moved = *this;
    moved.start_ += steps * (bytes >> 4);
    return moved;
  }

  [[nodiscard]] __device__ uint64_t descriptor(int depth) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRowsApart = uint64_t{8 * 128 >> 4} << 32;
    return kSwizzle128 | kEightRowsApart | (start_ + (depth >> 4));
  }

 private:
  uint32_t start_;
};

__device__ __forceinline__ void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Call after the wait: the compiler may read a result no earlier than this.
template <int kColumns>
__device__ __forceinline__ void claim(Fragment<kColumns>& result) {
#pragma unroll
  for (float& value : result.values) asm volatile("" : "+f"(value)::"memory");
}

#define RAGTILE_EIGHT(i)                                                                  \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
      "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])

// d = a * b^T, or d += a * b^T, with `a` in registers.
__device__ __forceinline__ void wgmma(Fragment<128>& d, const uint4& a, uint64_t b,
                                      bool accumulate) {
  asm volatile(
      "{\n .reg .pred accumulate;\n setp.ne.b32 accumulate, %69, 0;\n"
      " wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, accumulate, 1, 1;\n}"
      : RAGTILE_EIGHT(0), RAGTILE_EIGHT(8), RAGTILE_EIGHT(16), RAGTILE_EIGHT(24), RAGTILE_EIGHT(32),
        RAGTILE_EIGHT(40), RAGTILE_EIGHT(48), RAGTILE_EIGHT(56)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{accumulate}));
}

__device__ __forceinline__ void wgmma(Fragment<32>& d, const uint4& a, uint64_t b,
                                      bool accumulate) {
  asm volatile(
      "{\n .reg .pred accumulate;\n setp.ne.b32 accumulate, %21, 0;\n"
      " wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "{%16, %17, %18, %19}, %20, accumulate, 1, 1;\n}"
      : RAGTILE_EIGHT(0), RAGTILE_EIGHT(8)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{accumulate}));
}

#undef RAGTILE_EIGHT

}  // namespace ragtile::gpu::ptx
