// Decodes weights for FP8 rows, a k block at a time. `scale` gives what the products of a weight
// row's k block must be multiplied by.
//
// `decode` fills the fragments of one product. It finds the codes by one of two functions:
// `matrices_at(mma)` is the address that this lane gives ldmatrix, and `codes_at(half, block,
// byte)` that of a byte of a block of 32 elements, in the first or second of a thread's rows.
#pragma once

#include "cuda/gemm/decoders/fp4_to_e4m3.cuh"
#include "cuda/gemm/decoders/int4_to_e4m3.cuh"

namespace ragtile::gpu {

template <>
class Decoder<formats::Fp8_1x128, formats::Fp8_1x128> {
 public:
  using Format = formats::Fp8_1x128;
  using Tables = NoTables;

  struct Staged {
    float scale;
  };

  static constexpr int kStagedK = Format::kBlockColumns;
  static constexpr float kShrunkBy = 1;

  __device__ Decoder(const Tables&, bool) {}

  static __device__ float scale(const auto& scales) { return scales.each[0].scale; }

  static __device__ __forceinline__ void decode(auto matrices_at, auto, const auto*,
                                                ptx::KBlockFragments& fragments) {
#pragma unroll
    for (int mma = 0; mma < kStagedK / ptx::kMmaKBytes; ++mma)
      fragments[mma] = ptx::ldmatrix_x4(matrices_at(mma));
  }
};

}  // namespace ragtile::gpu
