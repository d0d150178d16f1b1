// The warp-wide MMA. Its operands and results lie in a warp as wgmma's do.
#pragma once

#include <cstdint>

namespace ragtile::gpu::ptx {

constexpr int kMmaM = 16;
constexpr int kMmaN = 8;
constexpr int kMmaKBytes = 32;
constexpr int kRowLanes = 4;  // that share a row of a register operand or of a result

// One thread's part of a result. In its warp's 16 rows, value 4i + 2h + j is at row
// lane / 4 + 8h and column 8i + 2 (lane % 4) + j.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  static constexpr __device__ int column_in_row(int index, int lane) {
    return index / 2 * 8 + lane % kRowLanes * 2 + index % 2;
  }

  // The thread's value number `index` in the first or second of its two rows.
  [[nodiscard]] __device__ float in_row(int half, int index) const {
    return values[index / 2 * 4 + half * 2 + index % 2];
  }
};

// A warp's register operands for 128 elements of K in E4M3.
using KBlockFragments = uint4[128 / kMmaKBytes];

// Each of these adds a * b^T to four values.
#define RAGTILE_MMA(name, instruction)                                     \
  __device__ __forceinline__ void name(float* d, uint4 a, uint2 b) {       \
    asm("mma.sync.aligned." instruction                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));     \
  }

RAGTILE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")  // has the bits of wgmma
RAGTILE_MMA(mma_f16, "m16n8k16.row.col.f32.f16.f16.f32")
RAGTILE_MMA(mma_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32")  // needs sm_89

#undef RAGTILE_MMA

}  // namespace ragtile::gpu::ptx
