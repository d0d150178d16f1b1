// The number types. Each has `from(float)` and `value()`. Conversions round to nearest, ties to
// even, unless they say otherwise; they have no branches, so that loops over them vectorize.
#pragma once

#include <ragtile/ragtile.h>

#include "core/math.hpp"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace ragtile::formats {

// The magnitudes of a small float type, leaving out its sign and its special codes.
template <int kMantissaBits, int kBias>
struct Minifloat {
  static constexpr int kDroppedBits = kFloatMantissaBits - kMantissaBits;

  static RAGTILE_HOST_DEVICE uint32_t encode(float magnitude) {
    const uint32_t least_normal = bits_of(power_of_two(1 - kBias));
    const uint32_t binade = max(bits_of(magnitude) & kFloatInfinity, least_normal);
    // Adding a number whose ulp is this binade's spacing makes the adder do the rounding.
    const uint32_t rounder = binade + (kDroppedBits << kFloatMantissaBits);
    const uint32_t ulps = bits_of(magnitude + float_of(rounder)) - rounder;
    return ulps + ((binade - least_normal) >> kDroppedBits);
  }

  static RAGTILE_HOST_DEVICE float decode(uint32_t code) {
    const float if_normal = float_of((code << kDroppedBits) + bits_of(power_of_two(-kBias)));
    const float if_subnormal = if_normal * 2 - power_of_two(1 - kBias);
    // The second reading is the smaller one exactly when the exponent field is zero.
    return float_of(min(bits_of(if_normal), bits_of(if_subnormal)));
  }
};

template <int kSignBit>
RAGTILE_HOST_DEVICE uint32_t sign_code(float value) {
  return bits_of(value) >> 31 << kSignBit;
}

template <int kSignBit>
RAGTILE_HOST_DEVICE float with_sign(float magnitude, uint32_t code) {
  return float_of(bits_of(magnitude) | (code >> kSignBit << 31));
}

struct Float32 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_FLOAT32;
  static constexpr float kMax = 0x1.FFFFFEp127F;

  float number;

  static RAGTILE_HOST_DEVICE Float32 from(float x) { return {x}; }
  [[nodiscard]] RAGTILE_HOST_DEVICE float value() const { return number; }
};

struct BFloat16 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_BFLOAT16;
  // As the format of a GEMM's plain rows.
  static constexpr ragtile_format kId = RAGTILE_FORMAT_BFLOAT16;
  static constexpr const char* kName = "bfloat16";
  static constexpr float kMax = 0x1.FEp127F;

  uint16_t code;

  static RAGTILE_HOST_DEVICE BFloat16 from(float x) {
    const uint32_t rounded = (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(is_nan(x) ? 0x7FFF : rounded)};
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE float value() const { return float_of(uint32_t{code} << 16); }
};

struct Float16 {
  using Magnitude = Minifloat<10, 15>;
  static constexpr float kMax = 65504;
  static constexpr uint32_t kInfinity = 0x7C00;

  uint16_t code;

  static RAGTILE_HOST_DEVICE Float16 from(float x) {
    const uint32_t rounded = Magnitude::encode(min(fabsf(x), 0x1p16F)) | sign_code<15>(x);
    return {static_cast<uint16_t>(is_nan(x) ? 0x7FFF : rounded)};
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE float value() const {
    const uint32_t magnitude = code & 0x7FFF;
    const float special = float_of(magnitude << Magnitude::kDroppedBits | kFloatInfinity);
    return with_sign<15>(magnitude >= kInfinity ? special : Magnitude::decode(magnitude), code);
  }
};

// The nearest value in the finite range of `Number`. A NaN stays.
template <class Number>
RAGTILE_HOST_DEVICE float saturated(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(Number::kMax));
  return x;
#else
  return fabsf(x) > Number::kMax ? copysignf(Number::kMax, x) : x;
#endif
}

struct E4M3 {
  using Magnitude = Minifloat<3, 7>;
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_FLOAT8_E4M3;
  static constexpr int kPerByte = 1;
  static constexpr float kMax = 448;
  static constexpr float kLeastNormal = 0x1p-6F;
  static constexpr float kQuotientLimit = 512;  // see Divider
  static constexpr uint8_t kNan = 0x7F;

  uint8_t code;

  // Saturates. `x` is not NaN.
  static RAGTILE_HOST_DEVICE uint32_t encode(float x) {
    return Magnitude::encode(min(fabsf(x), kMax)) | sign_code<7>(x);
  }
  // Reads the low byte.
  static RAGTILE_HOST_DEVICE float decode(uint32_t code) {
    const float magnitude = Magnitude::decode(code & 0x7F);
    const uint32_t nan = magnitude > kMax ? kFloatNan : 0;
    return with_sign<7>(float_of(bits_of(magnitude) | nan), code);
  }

  static RAGTILE_HOST_DEVICE E4M3 from(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return {__nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3)};
#else
    return {static_cast<uint8_t>(is_nan(x) ? kNan : encode(x))};
#endif
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE float value() const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
#else
    return decode(code);
#endif
  }
};

// Two codes share a byte, so this type has only static functions on codes.
struct E2M1 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_UINT8;
  static constexpr int kPerByte = 2;
  static constexpr float kMax = 6;
  static constexpr float kQuotientLimit = 6.5F;
  static constexpr float kRounder = 0x1p23F;  // adding this rounds to an integer

  // For |x| below 7, the magnitude's code plus the bits of kRounder. As a function of |x| the code
  // is the lowest of three lines, with slopes 2, 1 and 1/2.
  static RAGTILE_HOST_DEVICE uint32_t biased_code(float x) {
    const uint32_t halves = bits_of(fabsf(x) * 2 + kRounder);
    const uint32_t ones = bits_of(fabsf(x) + (kRounder + 2));
    const uint32_t twos = bits_of(fabsf(x) * 0.5F + (kRounder + 4));
    return min(min(halves, ones), twos);
  }
  // Saturates. `x` is not NaN.
  static RAGTILE_HOST_DEVICE uint32_t encode(float x) {
    return min(biased_code(x) - bits_of(kRounder), 7U) | sign_code<3>(x);
  }
  // A number whose ulp is the spacing of the values around `magnitude * factor`, which is below 7.
  // Adding and subtracting it rounds to the nearest value, even an eighth away from that product.
  static RAGTILE_HOST_DEVICE float rounder(float magnitude, float factor) {
    const uint32_t binade = bits_of(magnitude * (factor * (kRounder / 2))) & kFloatInfinity;
    return float_of(max(binade, bits_of(kRounder / 2)));
  }
  // Reads the low nibble.
  static RAGTILE_HOST_DEVICE float decode(uint32_t code) {
    return with_sign<3>(Minifloat<1, 1>::decode(code & 7), code);
  }
};

// Turns bytes of two E2M1 codes from one nibble order to the other.
RAGTILE_HOST_DEVICE uint32_t swap_nibbles(uint32_t bytes) {
  return (bytes & 0x0F0F'0F0F) << 4 | (bytes >> 4 & 0x0F0F'0F0F);
}

// The powers of two from 2^-127 (code 0) to 2^127.
struct E8M0 {
  static constexpr ragtile_dtype kDtype = RAGTILE_DTYPE_FLOAT8_E8M0;
  static constexpr uint8_t kNan = 0xFF;
  static constexpr uint32_t kSmallestBits = 0x0040'0000;  // 2^-127, a subnormal float

  uint8_t code;

  // Rounds the magnitude up, and saturates.
  static RAGTILE_HOST_DEVICE E8M0 from(float x) {
    const uint32_t bits = magnitude_bits(x);
    const uint32_t exponent = (bits + 0x007F'FFFF) >> kFloatMantissaBits;
    const uint32_t finite = bits <= kSmallestBits ? 0 : min(exponent, 254U);
    return {static_cast<uint8_t>(is_nan(x) ? kNan : finite)};
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE float value() const {
    const uint32_t bits = max(uint32_t{code} << kFloatMantissaBits, kSmallestBits);
    return float_of(code == kNan ? kFloatNan : bits);
  }
};

}  // namespace ragtile::formats

namespace ragtile {

// `dtype` has passed Argument::require_float.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the visitor is host code or device code, as the caller is
#endif
template <class Visitor>
RAGTILE_HOST_DEVICE auto visit_float(ragtile_dtype dtype, Visitor visit) {
  if (dtype == RAGTILE_DTYPE_BFLOAT16) return visit(formats::BFloat16{});
  if (dtype == RAGTILE_DTYPE_FLOAT16) return visit(formats::Float16{});
  return visit(formats::Float32{});
}

}  // namespace ragtile
