// Block FP8 for kernels that quantize on their way to something else.
#pragma once

#include "cuda/quantize/grid.cuh"
#include "cuda/quantize/run.cuh"
#include "formats/divider.hpp"

namespace ragtile::gpu {

// The largest magnitude among the values of kTeam neighbouring lanes, or NaN.
template <int kTeam, int kCount>
__device__ __forceinline__ float team_largest(const float (&values)[kCount]) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, magnitude_bits(value));
  return float_of(team_max<kTeam>(largest));
}

template <int kCount>
struct Fp8Run {
  formats::Float32 scale;
  Run<uint8_t, kCount> codes;
};

// `largest` is the largest magnitude in the whole block, which may be a row or a square.
template <int kCount>
__device__ __forceinline__ Fp8Run<kCount> to_block_fp8(float (&values)[kCount], float largest,
                                                       bool pow2_scales = false) {
  Fp8Run<kCount> run{formats::block_scale<formats::Fp8Rows>(largest, {.pow2 = pow2_scales})};
  if (formats::can_divide_by(run.scale.value())) {
    formats::Divider(run.scale.value(), largest, formats::E4M3::kQuotientLimit).divide(values);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      run.codes.words[i / 4] = ptx::encode_word(formats::E4M3{}, &values[i]);
    }
  }
  return run;
}

}  // namespace ragtile::gpu
