// Decodes weights for BF16 rows. The scales go into the decoded values, so the tensor cores can
// accumulate over all of K. In the microscaled formats, a code times its scale is exact in BF16.
//
// For each MMA, which is 16 deep, lane c of four needs elements 2c, 2c + 1, 2c + 8 and 2c + 9 of a
// row. All four read the same 16 bytes, and each picks out its own.
#pragma once

#include "cuda/gemm/decoders/decoder.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu {

// Decodes the first or the second half of a word of E4M3.
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, int half = 0) {
  float values[4];
  ptx::decode_word(formats::E4M3{}, codes, values);
  return ptx::pack_halves<formats::BFloat16>(values[2 * half], values[2 * half + 1]);
}

// `stage` turns a pair of records, of those in a word, into two BF16.
template <class Scale>
struct ScalePair;

template <>
struct ScalePair<formats::E4M3> {
  static __device__ uint32_t stage(uint32_t records, int pair) {
    return decode_pair(records, pair);
  }
};

// A code is an exponent. The smallest is a subnormal, and the largest, infinity here, is NaN.
template <>
struct ScalePair<formats::E8M0> {
  static __device__ __forceinline__ uint32_t stage(uint32_t records, int pair) {
    const uint32_t exponents = ptx::prmt(records, 0, pair == 0 ? 0x4140 : 0x4342) << 7;
    const uint32_t powers = __vmaxu2(exponents, 0x0040'0040);
    return ptx::fma_bf16x2(powers, 0, powers);
  }
};

// `decode` takes its block's scale in both halves of a word. Its values are kShrunkBy times too
// small.
template <class Element>
class ElementDecoder;

// A permute takes four codes as its selectors, and looks up for each the BF16 192 + 2 * value. One
// fused multiply-add then removes the 192 and applies the scale.
template <>
class ElementDecoder<formats::E2M1> {
 public:
  static constexpr int kMmas = 2;         // in 16 bytes
  static constexpr float kShrunkBy = 32;  // so that the scales 2^-127 to 2^126 all stay exact

  __device__ explicit ElementDecoder(bool high_first)
      : own_bytes_(0x40 + ptx::lane() % ptx::kRowLanes * 0x11),
        first_pair_(ptx::opaque(high_first ? 0x4041 : 0x4140)) {}

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int mma,
                                                        uint32_t scale) const {
    const uint32_t own = mma == 0 ? ptx::prmt(codes.x, codes.y, own_bytes_)
                                  : ptx::prmt(codes.z, codes.w, own_bytes_);
    // A selector whose top bit is set gives zero, so each table answers for one sign. The permutes
    // fill the integer pipe, so the codes are complemented by a multiply-add, which uses another.
    const uint32_t complements = own * all_ones_ - 1;
    const uint32_t low_bytes =
        ptx::prmt(positive_, 0x4C48'4644, own) + ptx::prmt(negative_, 0x403F'3E3D, complements);
    constexpr float kStep = 0.5F / kShrunkBy;
    const uint32_t terms =
        ptx::mul_bf16x2(scale, ptx::pack_halves<formats::BFloat16>(kStep, -192 * kStep));
    const auto pair = [&](uint32_t selectors) {
      constexpr uint32_t kHighByte = 0x43;
      return ptx::fma_bf16x2(ptx::prmt(low_bytes, kHighByte, selectors), ptx::repeat_half(terms, 0),
                             ptx::repeat_half(terms, 1));
    };
    return {pair(first_pair_), pair(first_pair_ + 0x0202)};
  }

 private:
  uint32_t own_bytes_;
  uint32_t first_pair_;
  uint32_t positive_ = ptx::opaque(0x4342'4140);  // the first half of each table
  uint32_t negative_ = ptx::opaque(0x3C3A'3834);
  uint32_t all_ones_ = ptx::opaque(~0U);
};

template <>
class ElementDecoder<formats::E4M3> {
 public:
  static constexpr int kMmas = 1;
  static constexpr float kShrunkBy = 1;

  __device__ explicit ElementDecoder(bool)
      : own_bytes_(0x10 + ptx::lane() % ptx::kRowLanes * 0x22) {}

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int, uint32_t scale) const {
    const auto pair = [&](uint32_t low, uint32_t high) {
      return ptx::mul_bf16x2(decode_pair(ptx::prmt(low, high, own_bytes_)), scale);
    };
    return {pair(codes.x, codes.y), pair(codes.z, codes.w)};
  }

 private:
  uint32_t own_bytes_;
};

template <class WeightFormat>
class Decoder<formats::BFloat16, WeightFormat> {
  using Elements = ElementDecoder<typename WeightFormat::Element>;

 public:
  using Format = WeightFormat;
  using Tables = NoTables;
  using Staged = uint32_t;

  static constexpr int kStagedK = 2 * Format::kBlockColumns;
  static constexpr float kShrunkBy = Elements::kShrunkBy;
  static constexpr int kMmaK = ptx::kMmaKBytes / sizeof(formats::BFloat16);
  static constexpr int kMmas = Elements::kMmas;  // in 16 bytes of codes

  __device__ Decoder(const Tables&, bool high_first) : elements_(high_first) {}

  static __device__ __forceinline__ Staged stage(uint32_t records, int pair) {
    return ScalePair<typename Format::Scale>::stage(records, pair);
  }

  // A row's part of an MMA. `mma` counts from the first of the scales, and `codes` hold it.
  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int mma,
                                                        const auto& scales) const {
    const int block = mma * kMmaK / Format::kBlockColumns;
    return elements_.decode(codes, mma % kMmas,
                            ptx::repeat_half(scales.each[block / 2], block % 2));
  }

 private:
  Elements elements_;
};

}  // namespace ragtile::gpu
