// Hopper's warpgroup matrix multiply, for E4M3 and BF16.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu::ptx {

constexpr int kWgmmaKBytes = 32;

// Where a swizzled box of FP32 rows has a lane's values `index` and `index + 1`.
__device__ __forceinline__ uint32_t offset_of_floats(int lane, int index) {
  return swizzled(lane / 4 + index % 4 * 4, index / 4 * 2 + lane % 4 / 2) + lane % 2 * 8;
}

// A K-major operand in shared memory, with rows of 128 bytes in the 128-byte swizzle.
class MatrixDescriptor {
 public:
  __device__ explicit MatrixDescriptor(const void* tile)
      : start_(shared_address(tile) >> 4 & 0x3FFF) {}

  [[nodiscard]] __device__ MatrixDescriptor after(uint32_t steps, uint32_t bytes) const {
    MatrixDescriptor moved = *this;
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

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// For all but the latest `kPending` commits.
template <int kPending = 0>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Call after the wait: the compiler may read a result no earlier than this.
template <int kColumns>
__device__ __forceinline__ void fence_operand(Fragment<kColumns>& result) {
#pragma unroll
  for (float& value : result.values) asm volatile("" : "+f"(value)::"memory");
}

// Each width needs its own text: the result's registers are operands 0 and up, and the rest follow.
#define RAGTILE_TEXT_8 "%0, %1, %2, %3"
#define RAGTILE_TEXT_16 RAGTILE_TEXT_8 ", %4, %5, %6, %7"
#define RAGTILE_TEXT_32 RAGTILE_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RAGTILE_TEXT_48 RAGTILE_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define RAGTILE_TEXT_64 RAGTILE_TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define RAGTILE_TEXT_80 RAGTILE_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RAGTILE_TEXT_96 RAGTILE_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define RAGTILE_TEXT_112 RAGTILE_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define RAGTILE_TEXT_128 RAGTILE_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define RAGTILE_TEXT_256                                                           \
  RAGTILE_TEXT_128                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76"              \
  ", %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89"              \
  ", %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102"           \
  ", %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115" \
  ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define RAGTILE_VALUES_8(i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3])
#define RAGTILE_VALUES_16(i) RAGTILE_VALUES_8(i), RAGTILE_VALUES_8(i + 4)
#define RAGTILE_VALUES_32(i) RAGTILE_VALUES_16(i), RAGTILE_VALUES_16(i + 8)
#define RAGTILE_VALUES_48(i) RAGTILE_VALUES_32(i), RAGTILE_VALUES_16(i + 16)
#define RAGTILE_VALUES_64(i) RAGTILE_VALUES_32(i), RAGTILE_VALUES_32(i + 16)
#define RAGTILE_VALUES_80(i) RAGTILE_VALUES_64(i), RAGTILE_VALUES_16(i + 32)
#define RAGTILE_VALUES_96(i) RAGTILE_VALUES_64(i), RAGTILE_VALUES_32(i + 32)
#define RAGTILE_VALUES_112(i) RAGTILE_VALUES_64(i), RAGTILE_VALUES_48(i + 32)
#define RAGTILE_VALUES_128(i) RAGTILE_VALUES_64(i), RAGTILE_VALUES_64(i + 32)
#define RAGTILE_VALUES_256(i) RAGTILE_VALUES_128(i), RAGTILE_VALUES_128(i + 64)

#define RAGTILE_WGMMA(width, types, operands, flag, options, ...)                          \
  asm volatile("{\n .reg .pred accumulate;\n setp.ne.b32 accumulate, " flag                \
               ", 0;\n"                                                                    \
               " wgmma.mma_async.sync.aligned.m64n" #width types " {" RAGTILE_TEXT_##width \
               "}, " operands ", accumulate, " options ";\n}"                              \
               : RAGTILE_VALUES_##width(0)                                                 \
               : __VA_ARGS__)
#define RAGTILE_A_IN_REGISTERS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)

// `wgmma` is d = a * b^T or d += a * b^T in E4M3; `wgmma_bf16` always adds. `a` is in registers.
#define RAGTILE_DEFINE_WIDTH(width, operands, flag)                                              \
  __device__ __forceinline__ void wgmma(Fragment<width>& d, const uint4& a, uint64_t b,          \
                                        bool accumulate) {                                       \
    RAGTILE_WGMMA(width, "k32.f32.e4m3.e4m3", operands, flag, "1, 1", RAGTILE_A_IN_REGISTERS,    \
                  "r"(int{accumulate}));                                                         \
  }                                                                                              \
  __device__ __forceinline__ void wgmma_bf16(Fragment<width>& d, const uint4& a, uint64_t b) {   \
    RAGTILE_WGMMA(width, "k16.f32.bf16.bf16", operands, flag, "1, 1, 0", RAGTILE_A_IN_REGISTERS, \
                  "r"(1));                                                                       \
  }

RAGTILE_DEFINE_WIDTH(8, "{%4, %5, %6, %7}, %8", "%9")
RAGTILE_DEFINE_WIDTH(16, "{%8, %9, %10, %11}, %12", "%13")
RAGTILE_DEFINE_WIDTH(32, "{%16, %17, %18, %19}, %20", "%21")
RAGTILE_DEFINE_WIDTH(64, "{%32, %33, %34, %35}, %36", "%37")
RAGTILE_DEFINE_WIDTH(128, "{%64, %65, %66, %67}, %68", "%69")

// The same with `a` in shared memory.
#define RAGTILE_DEFINE_SHARED_WIDTH(width, operands, flag)                                  \
  __device__ __forceinline__ void wgmma(Fragment<width>& d, uint64_t a, uint64_t b,         \
                                        bool accumulate) {                                  \
    RAGTILE_WGMMA(width, "k32.f32.e4m3.e4m3", operands, flag, "1, 1", "l"(a), "l"(b),       \
                  "r"(int{accumulate}));                                                    \
  }                                                                                         \
  __device__ __forceinline__ void wgmma_bf16(Fragment<width>& d, uint64_t a, uint64_t b) {  \
    RAGTILE_WGMMA(width, "k16.f32.bf16.bf16", operands, "1", "1, 1, 0, 0", "l"(a), "l"(b)); \
  }

RAGTILE_DEFINE_SHARED_WIDTH(16, "%8, %9", "%10")
RAGTILE_DEFINE_SHARED_WIDTH(32, "%16, %17", "%18")
RAGTILE_DEFINE_SHARED_WIDTH(48, "%24, %25", "%26")
RAGTILE_DEFINE_SHARED_WIDTH(64, "%32, %33", "%34")
RAGTILE_DEFINE_SHARED_WIDTH(80, "%40, %41", "%42")
RAGTILE_DEFINE_SHARED_WIDTH(96, "%48, %49", "%50")
RAGTILE_DEFINE_SHARED_WIDTH(112, "%56, %57", "%58")
RAGTILE_DEFINE_SHARED_WIDTH(128, "%64, %65", "%66")
RAGTILE_DEFINE_SHARED_WIDTH(256, "%128, %129", "%130")

// Starts product = a * b^T over a k block, or product += a * b^T, as one commit.
template <int kColumns>
__device__ __forceinline__ void wgmma_k_block(Fragment<kColumns>& product, const KBlockFragments& a,
                                              MatrixDescriptor b, bool adds = false) {
  wgmma_fence();
#pragma unroll
  for (int mma = 0; mma < sizeof a / sizeof a[0]; ++mma)
    wgmma(product, a[mma], b.descriptor(mma * kWgmmaKBytes), adds || mma > 0);
  wgmma_commit_group();
}

}  // namespace ragtile::gpu::ptx
