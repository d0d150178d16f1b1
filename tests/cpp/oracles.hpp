// Whether our encoders agree with the CUDA toolkit's, which run on the host and on the device.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "formats/numbers.hpp"

namespace ragtile::formats {

RAGTILE_HOST_DEVICE uint32_t toolkit_e4m3(float x) {
  return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
}

RAGTILE_HOST_DEVICE uint32_t toolkit_e2m1(float x) {
  return __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest) & 0xF;
}

// One bit for each encoder that differs: E8M0, E4M3, E2M1, BFloat16, Float16 from the lowest up.
RAGTILE_HOST_DEVICE uint32_t differing_encoders(float x) {
  const bool e8m0 =
      E8M0::from(x).code != __nv_cvt_float_to_e8m0(fabsf(x), __NV_SATFINITE, cudaRoundPosInf);
  const bool e4m3 = E4M3::from(x).code != toolkit_e4m3(x);
  const bool e2m1 = !is_nan(x) && E2M1::encode(x) != toolkit_e2m1(x);
  const bool bfloat16 = BFloat16::from(x).code != __nv_bfloat16_raw(__float2bfloat16_rn(x)).x;
  const bool float16 = Float16::from(x).code != __half_raw(__float2half_rn(x)).x;
  return e8m0 | e4m3 << 1 | e2m1 << 2 | bfloat16 << 3 | float16 << 4;
}

}  // namespace ragtile::formats
