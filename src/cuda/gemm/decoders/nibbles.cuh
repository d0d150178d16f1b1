// Which 4-bit codes a lane needs for a k block's MMAs in E4M3; see to_e4m3.cuh.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {

// Of each 16 elements, lane c of four needs the four from 4c. `decode_four(codes, half, k)` turns
// those into a word, where `k` is the first of the 16.
__device__ __forceinline__ void decode_nibbles(auto codes_at, bool high_first, auto decode_four,
                                               ptx::KBlockFragments& fragments) {
  const uint32_t byte = ptx::lane() % ptx::kRowLanes * sizeof(uint16_t);
#pragma unroll
  for (int mma = 0; mma < kBlockK / ptx::kMmaKBytes; ++mma) {
    const auto word = [&](int half, int piece) {
      const auto* const own = reinterpret_cast<const uint16_t*>(codes_at(half, mma, byte));
      return decode_four(own[piece * ptx::kRowLanes], half, mma * ptx::kMmaKBytes + piece * 16);
    };
    fragments[mma] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }
  if (!high_first) return;
  const auto swap_pairs = [](uint32_t bytes) { return ptx::prmt(bytes, 0, 0x2301); };
#pragma unroll
  for (uint4& words : fragments)
    words = {swap_pairs(words.x), swap_pairs(words.y), swap_pairs(words.z), swap_pairs(words.w)};
}

}  // namespace ragtile::gpu
