// Decodes INT4 to E4M3; see to_e4m3.cuh. A table for each scale and zero point would cost more to
// make than a lane's few codes repay, so their values are computed in FP16 and converted.
#pragma once

#include "cuda/gemm/decoders/nibbles.cuh"
#include "cuda/gemm/decoders/to_bf16.cuh"

namespace ragtile::gpu {

// A nibble at the bottom of an FP16 is a subnormal. One fused multiply-add takes off the zero point
// exactly, and leaves the difference 2^kLackingBinades times too small, which the scale makes up.
template <formats::HasZeroPoints WeightFormat>
class Decoder<formats::Fp8PerToken, WeightFormat> {
  static constexpr int kLackingBinades = 9;
  static constexpr uint32_t kToSize = 0x6800'7800;  // 2^15 for a low nibble, 2^11 for a high one
  static constexpr bool kHasOneGroup = WeightFormat::kBlockColumns == kBlockK;  // in a k block

 public:
  using Format = WeightFormat;
  using Tables = NoTables;
  // Two scales in BF16, or two zero points in FP16. A k block's only scale is staged as its factor
  // and the k block's scale, which spares the consumers an eighth of their instructions.
  using Staged = uint32_t;

  static constexpr int kStagedK = min(2 * Format::kBlockColumns, kBlockK);
  static constexpr float kShrunkBy = 1;

  __device__ Decoder(const Tables&, bool high_first) : high_first_(high_first) {}

  static __device__ __forceinline__ Staged stage(const QuantizedView& weights, uint32_t records,
                                                 int byte) {
    const uint32_t pair = ScalePair<formats::Int4Grid>::stage(weights, records, byte);
    if constexpr (!kHasOneGroup) return pair;
    const float block_scale = formats::Fp8PerToken::int4_scale(float_of(pair << 16));
    return ptx::prmt(factors_of(pair, inverse_of(block_scale)), bits_of(block_scale), 0x7610);
  }

  static __device__ __forceinline__ Staged stage_zero_points(uint32_t records, int byte) {
    return ptx::mul_f16x2(ptx::prmt(records, 0, 0x4140 + byte * 0x0101), 0xF800'F800);  // -2^15
  }

  static __device__ __forceinline__ float scale(const auto& scales) {
    using formats::BFloat16;
    uint32_t pair = scales.each[0];
    if constexpr (kHasOneGroup) return float_of(pair & 0xFFFF'0000);
    if constexpr (kStagedK < kBlockK) pair = ptx::max_abs<BFloat16>(pair, scales.each[1]);
    return formats::Fp8PerToken::int4_scale(float_of(ptx::max_abs<BFloat16>(pair, pair << 16)));
  }

  __device__ __forceinline__ void decode(auto, auto codes_at, const auto* scales,
                                         ptx::KBlockFragments& fragments) const {
    uint32_t factors[2][kBlockK / kStagedK];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse = inverse_of(scale(scales[half]));
#pragma unroll
      for (int i = 0; i < kBlockK / kStagedK; ++i) {
        const uint32_t staged = scales[half].each[i];
        factors[half][i] = kHasOneGroup ? staged : factors_of(staged, inverse);
      }
    }
    const auto decode_four = [&](uint32_t codes, int half, int k) {
      const auto own = [&](const auto& pairs) {
        return ptx::repeat_half(pairs[k / kStagedK], k % kStagedK / Format::kBlockColumns);
      };
      const auto values = [&](uint32_t word) {
        const uint32_t zero_point = own(scales[half].zero_points.each);
        return ptx::mul_f16x2(ptx::fma_f16x2(word & 0x00F0'000F, kToSize, zero_point),
                              own(factors[half]));
      };
      const uint32_t twice = codes * both_halves_;
      return ptx::encode_halves(values(twice), values(twice >> 8));
    };
    decode_nibbles(codes_at, high_first_, decode_four, fragments);
  }

 private:
  // It also makes up the lacking binades.
  static __device__ __forceinline__ float inverse_of(float block_scale) {
    return float_of(bits_of(1.0F) + bits_of(power_of_two(kLackingBinades)) - bits_of(block_scale));
  }

  // What two groups' differences are multiplied by, in FP16.
  static __device__ __forceinline__ uint32_t factors_of(uint32_t scales, float inverse) {
    const float2 pair = ptx::unpack_halves<formats::BFloat16>(scales);
    return ptx::pack_halves<formats::Float16>(pair.x * inverse, pair.y * inverse);
  }

  bool high_first_;
  uint32_t both_halves_ = ptx::opaque(0x0001'0001);  // a permute would take the busier pipe
};

}  // namespace ragtile::gpu
