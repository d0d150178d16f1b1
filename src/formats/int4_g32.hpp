// Symmetric INT4 with a BF16 scale for each 32 elements. A value is (code - 8) * scale.
#pragma once

#include "formats/block.hpp"

namespace ragtile::formats {

struct Int4 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_UINT8;
  static constexpr int kPerByte = 2;
  static constexpr int kZero = 8;

  // Reads the low nibble.
  static RAGTILE_HOST_DEVICE float decode(uint32_t code) {
    return static_cast<float>(static_cast<int>(code & 15) - kZero);
  }
};

struct Int4_g32 {
  using Element = Int4;
  using Scale = BFloat16;
  static constexpr ragtile_format kId = RAGTILE_FORMAT_INT4_G32;
  static constexpr const char* kName = "int4_g32";
  static constexpr int kBlockRows = 1;
  static constexpr int kBlockColumns = 32;
  static constexpr bool kHasGlobalScale = false;

  static RAGTILE_HOST_DEVICE float effective_scale(Scale scale, ScaleContext) {
    return scale.value();
  }
};

}  // namespace ragtile::formats

#ifdef __CUDACC__
#include "cuda/gemm/decoders/to_bf16.cuh"

namespace ragtile::gpu {

template <>
struct ScalePair<formats::BFloat16> {
  static __device__ uint32_t stage(uint32_t records, int) { return records; }
};

// A code in the low bits of the BF16 128 adds itself to that. The product with the scale is
// rounded.
template <>
class ElementDecoder<formats::Int4> {
 public:
  static constexpr int kMmas = 2;
  static constexpr float kShrunkBy = 1;

  __device__ explicit ElementDecoder(bool high_first)
      : own_byte_(ptx::lane() % ptx::kRowLanes * 0x0101 + (high_first ? 0x0004 : 0x0400)) {}

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int mma,
                                                        uint32_t scale) const {
    const auto pair = [&](uint32_t word) {
      const uint32_t biased = (ptx::prmt(word, word >> 4, own_byte_) & 0x000F'000F) | 0x4300'4300;
      constexpr float kBias = -128 - formats::Int4::kZero;
      const uint32_t values = ptx::fma_bf16x2(biased, ptx::pack_halves<formats::BFloat16>(1, 1),
                                              ptx::pack_halves<formats::BFloat16>(kBias, kBias));
      return ptx::mul_bf16x2(values, scale);
    };
    return {pair(mma == 0 ? codes.x : codes.z), pair(mma == 0 ? codes.y : codes.w)};
  }

 private:
  uint32_t own_byte_;
};

}  // namespace ragtile::gpu
#endif
