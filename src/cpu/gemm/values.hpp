// The value of each code: as tables for vector decoders, and by arithmetic for the portable one.
#pragma once

#include "cpu/gemm/strip.hpp"

namespace ragtile::cpu {

// The two bytes of each of sixteen BF16 values, for byte shuffles.
struct alignas(32) ByteTables {
  uint8_t low[16];
  uint8_t high[16];
};

// Reads the low bits of `code`.
template <class Format>
float element_of(uint32_t code) {
  if constexpr (formats::IsPlain<Format>) {
    return float_of(code << 16);
  } else {
    return Format::Element::decode(code);
  }
}

template <class Format>
float zero_of(uint8_t key) {
  return formats::HasZeroPoints<Format> ? key : 0;
}

template <class Format>
float scale_of(uint8_t key) {
  if constexpr (HasByteScales<Format>) return typename Format::Scale{key}.value();
  return 1;
}

// Each 4-bit code's value under each key, before INT4's factor. All are exact in BF16.
template <class Format>
struct NibbleTables {
  // The first task makes them, so they keep subnormals whatever mode the library was loaded in.
  static const NibbleTables& get() {
    static const NibbleTables tables;
    return tables;
  }

  ByteTables of_key[256];
  uint16_t whole[256][16];  // the same, with their bytes together
  alignas(kCacheLine) float elements[16];

 private:
  [[gnu::noinline, gnu::cold]] NibbleTables() {
    for (int code = 0; code < 16; ++code) elements[code] = element_of<Format>(code);
    for (int key = 0; key < 256; ++key) {
      for (int code = 0; code < 16; ++code) {
        const uint32_t bits =
            bits_of((elements[code] - zero_of<Format>(key)) * scale_of<Format>(key));
        whole[key][code] = bits >> 16;
        of_key[key].low[code] = bits >> 16;
        of_key[key].high[code] = bits >> 24;
      }
    }
  }
};

// Writes one piece of one row of a strip, in steps of `stride`.
template <class Strip, class Format = typename Strip::Format>
void decode_portably(const Strip& strip, int row, int piece, float* steps, int stride) {
  constexpr int kPairs = kPiece / 2;
  constexpr int kBits = formats::bytes_of<Format>(8);
  std::conditional_t<kBits == 4, uint8_t, std::conditional_t<kBits == 8, uint16_t, uint32_t>>
      pairs[kPairs];
  std::memcpy(pairs, strip.codes + row * strip.stride + piece * sizeof pairs, sizeof pairs);
  const auto key = [&](int half) { return HasKeys<Format> ? strip.keys_in(piece)(row, half) : 0; };
  const float zero = zero_of<Format>(key(0));
  float factors[] = {scale_of<Format>(key(0)), scale_of<Format>(key(1))};
  if (formats::HasZeroPoints<Format>)
    factors[0] = factors[1] = strip.factors[piece * Strip::kBlocks / kPieces][row];
  float elements[2][kPairs];
#pragma omp simd
  for (int i = 0; i < kPairs; ++i) {
    elements[0][i] = element_of<Format>(pairs[i]) - zero;
    elements[1][i] = element_of<Format>(pairs[i] >> kBits) - zero;
  }
#pragma GCC unroll 8
  for (int step = 0; step < kPieceSteps; ++step) {
#pragma omp simd
    for (int chain = 0; chain < kChains; ++chain) {
      const int k = element_at(step, chain);
      steps[step * stride + chain] = elements[k % 2][k / 2] * factors[step / 4];
    }
  }
}

// The nearest value of a small float type, for an `x` in its range. A NaN stays.
template <int kMantissaBits, int kBias>
float nearest(formats::Minifloat<kMantissaBits, kBias> type, float x) {
  const uint32_t binade = max(bits_of(x) & kFloatInfinity, bits_of(power_of_two(1 - kBias)));
  // The sum's ulp is the spacing of that binade, whichever sign `x` has.
  const float rounder = float_of(binade) * (1.5F * power_of_two(type.kDroppedBits));
  return (x + rounder) - rounder;
}

// Makes a strip's decoded weights those that the FP8 tensor cores would get.
template <class Format>
void round_to_e4m3(float* weights, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    float weight = weights[i];
    if constexpr (Format::kHasGlobalScale) weight /= formats::Fp8PerToken::kNvfp4ShrunkBy;
    if constexpr (formats::HasZeroPoints<Format>)
      weight = nearest(formats::Float16::Magnitude{}, weight);
    weights[i] = nearest(formats::E4M3::Magnitude{}, weight);
  }
}

}  // namespace ragtile::cpu
