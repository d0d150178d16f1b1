// Block FP8 for kernels that quantize on their way to something else.
#pragma once

#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "formats/divider.hpp"

namespace ragtile::gpu {

// The amax among the values of kTeam neighbouring lanes, or NaN.
template <int kTeam, int kCount>
__device__ __forceinline__ float team_amax(const float (&values)[kCount]) {
  uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, magnitude_bits(value));
  return float_of(team_max<kTeam>(amax));
}

// Encodes the elements of one block, which may be a row or a square.
class alignas(16) BlockEncoder {
 public:
  __device__ explicit BlockEncoder(float amax, bool pow2_scales = false)
      : scale_(formats::block_scale<formats::Fp8_1x128>(amax, {.pow2 = pow2_scales})),
        divider_(scale_.value(), amax, formats::E4M3::kQuotientLimit) {}

  [[nodiscard]] __device__ formats::Float32 scale() const { return scale_; }

  template <int kCount>
  __device__ __forceinline__ Vector<uint8_t, kCount> encode(float (&values)[kCount]) const {
    Vector<uint8_t, kCount> codes;
    divider_.divide(values);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint32_t word = ptx::encode_word(formats::E4M3{}, &values[i]);
      codes.words[i / 4] = formats::can_divide_by(scale_.value()) ? word : 0;
    }
    return codes;
  }

 private:
  formats::Float32 scale_;
  formats::Divider divider_;
};

template <int kCount>
struct QuantizedPart {
  Vector<uint8_t, kCount> codes;
  float scale;
};

// Each team of neighbouring lanes holds one 1x128 block. The whole warp must call this.
template <class Element, int kCount>
__device__ __forceinline__ QuantizedPart<kCount> quantize_in_teams(
    const Vector<Element, kCount>& part) {
  constexpr int kTeam = formats::Fp8_1x128::kBlockColumns / kCount;
  float values[kCount];
  part.unpack(values);
  const BlockEncoder encoder(float_of(team_max<kTeam>(part.amax_bits())));
  return {encoder.encode(values), encoder.scale().value()};
}

}  // namespace ragtile::gpu
