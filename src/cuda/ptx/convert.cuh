// The conversions of formats/numbers.hpp on packed words, with the hardware's instructions where it
// has them.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "formats/int4.hpp"

namespace ragtile::gpu::ptx {

// Rounds to BFloat16 or Float16; `low` goes in the low half.
template <class Half>
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, formats::BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Half>
__device__ __forceinline__ float2 unpack_halves(uint32_t pair) {
  if constexpr (std::is_same_v<Half, formats::BFloat16>) {
    return {float_of(pair << 16), float_of(pair & 0xFFFF'0000)};
  } else {
    return __half22float2(__halves2half2(__ushort_as_half(static_cast<uint16_t>(pair)),
                                         __ushort_as_half(static_cast<uint16_t>(pair >> 16))));
  }
}

// As __byte_perm, but where a selector's top bit is set, the byte's sign fills its place.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// One half of a pair, in both halves. A multiplication takes this operand at no cost.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

__device__ __forceinline__ uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two BFloat16 products, subnormals kept.
__device__ __forceinline__ uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return fma_bf16x2(a, b, 0x8000'8000);  // adding -0 changes nothing
#endif
}

__device__ __forceinline__ uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ uint32_t mul_f16x2(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// For each number in a word, the larger magnitude, or NaN if either is. Its sign means nothing.
template <class Number>
__device__ __forceinline__ uint32_t max_abs(uint32_t a, uint32_t b) {
  if constexpr (sizeof(Number) == 4) {
    return max(a & ~kFloatSign, b & ~kFloatSign);
  } else {
#if __CUDA_ARCH__ >= 860
    if constexpr (std::is_same_v<Number, formats::BFloat16>) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
#else
    return __vmaxu2(a & 0x7FFF'7FFF, b & 0x7FFF'7FFF);
#endif
  }
}

// One word of codes, the first element lowest.
__device__ __forceinline__ uint32_t encode_word(formats::E4M3, const float* x) {
#if __CUDA_ARCH__ >= 890
  uint32_t word;
  asm("{\n .reg .b16 low, high;\n"
      " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      " mov.b32 %0, {low, high};\n}"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
#else
  using formats::E4M3;
  return E4M3::encode(x[0]) | E4M3::encode(x[1]) << 8 | E4M3::encode(x[2]) << 16 |
         E4M3::encode(x[3]) << 24;
#endif
}

// One word of E4M3 from two pairs of Float16 that are not NaN.
__device__ __forceinline__ uint32_t encode_halves(uint32_t low, uint32_t high) {
#if __CUDA_ARCH__ >= 890
  asm("{\n .reg .b16 low, high;\n"
      " cvt.rn.satfinite.e4m3x2.f16x2 low, %0;\n"
      " cvt.rn.satfinite.e4m3x2.f16x2 high, %1;\n"
      " mov.b32 %0, {low, high};\n}"
      : "+r"(low)
      : "r"(high));
  return low;
#else
  const auto in_high_bytes = [](uint32_t pair) {
    constexpr uint32_t kOnes = 0x3C00'3C00;
    const uint32_t magnitudes = __vminu2(pair & 0x7FFF'7FFF, 0x5F00'5F00);
    // A sum with a number seven binades up keeps just the bits that E4M3 has.
    const uint32_t rounders = __vmaxu2(magnitudes & 0x7C00'7C00, 0x2400'2400) + 0x1C00'1C00;
    const uint32_t sums = fma_f16x2(magnitudes, kOnes, rounders);
    const uint32_t rounded = fma_f16x2(rounders, kOnes | 0x8000'8000, sums);
    // At 2^-8 of its size, a magnitude has its code in bits 7 to 13, even if it is subnormal.
    return mul_f16x2(rounded, 0x1C00'1C00) * 2 | (pair & 0x8000'8000);
  };
  return prmt(in_high_bytes(low), in_high_bytes(high), 0x7531);
#endif
}

// No magnitude may reach 7: leaving out the clamp saves a seventh of the work.
__device__ __forceinline__ uint32_t encode_word(formats::E2M1, const float* x) {
  uint32_t biased = 0;
  uint32_t top_nibbles = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    biased = biased * 16 + formats::E2M1::biased_code(x[i]);
    top_nibbles = __funnelshift_l(bits_of(x[i]), top_nibbles, 4);
  }
  return (biased - bits_of(formats::E2M1::kRounder) * 0x1111'1111) | (top_nibbles & 0x8888'8888);
}

__device__ __forceinline__ uint32_t encode_word(formats::Int4, const float* x) {
  uint32_t biased = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) biased = biased * 16 + bits_of(formats::Int4::biased_code(x[i]));
  return biased - bits_of(formats::Int4::kRounder) * 0x1111'1111;
}

// Turns the first or second half of a word of E4M3 into two Float16 that are exactly
// kWidenedShrunkBy times too small. It is for GPUs that cannot convert FP8.
constexpr float kWidenedShrunkBy = 256;

__device__ __forceinline__ uint32_t widen_e4m3(uint32_t word, int half) {
  const uint32_t codes = prmt(word, 0, half == 0 ? 0x4140 : 0x4342);
  // Shifting puts the sign in the exponent's top bit, and a carry moves it on. That bit must end up
  // set only for NaN, which is the one magnitude that carries into it.
  const uint32_t with_sign = codes * 0x80 + 0x4000'4000;
  const uint32_t incremented = codes * 0x80 + 0x0080'0080;
  return with_sign ^ (~incremented & 0x4000'4000);
}

// For an element that has nothing faster.
template <class Element>
__device__ __forceinline__ void decode_word(Element, uint32_t word, float* values) {
#pragma unroll
  for (int i = 0; i < 4 * Element::kPerByte; ++i)
    values[i] = Element::decode(word >> 8 / Element::kPerByte * i);
}

__device__ __forceinline__ void decode_word(formats::E4M3, uint32_t word, float* values) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(word >> 8 * i)));
    const float2 pair = unpack_halves<formats::Float16>(halves);
#else
    const float2 shrunk = unpack_halves<formats::Float16>(widen_e4m3(word, i / 2));
    const float2 pair = {shrunk.x * kWidenedShrunkBy, shrunk.y * kWidenedShrunkBy};
#endif
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

// A permute looks up the top byte of each magnitude as a Float16, four at a time.
__device__ __forceinline__ void decode_word(formats::E2M1, uint32_t word, float* values) {
  constexpr uint32_t kLowTable = 0x3E3C'3800;   // 0, 0.5, 1, 1.5
  constexpr uint32_t kHighTable = 0x4644'4240;  // 2, 3, 4, 6
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const uint32_t codes = word >> 4 * i;
    const uint32_t signs = __byte_perm(codes << 4, codes, 0x5140) & 0x8080'8080;
    const uint32_t tops = __byte_perm(kLowTable, kHighTable, codes & 0x7777) | signs;
    const float2 first = unpack_halves<formats::Float16>(__byte_perm(tops, 0, 0x1404));
    const float2 second = unpack_halves<formats::Float16>(__byte_perm(tops, 0, 0x3424));
    values[i] = first.x;
    values[i + 1] = first.y;
    values[i + 2] = second.x;
    values[i + 3] = second.y;
  }
}

}  // namespace ragtile::gpu::ptx
