// Decodes weights for BF16 rows. The scales go into the decoded values, so the tensor cores can
// accumulate over all of K. In the microscaled formats, a code times its scale is exact in BF16.
// In INT4, the scale and then the product are rounded.
//
// For each MMA, which is 16 deep, lane c of four needs elements 2c, 2c + 1, 2c + 8 and 2c + 9 of a
// row. All four read the same 16 bytes, and each picks out its own.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {

// Decodes the first or the second half of a word of E4M3.
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, int half = 0) {
  float values[4];
  ptx::decode_word(formats::E4M3{}, codes, values);
  return ptx::pack_halves<formats::BFloat16>(values[2 * half], values[2 * half + 1]);
}

// `stage` turns the two records that start at a byte of a word into two BF16.
template <class Scale>
struct ScalePair;

template <>
struct ScalePair<formats::E4M3> {
  static __device__ uint32_t stage(const QuantizedView&, uint32_t records, int byte) {
    return decode_pair(records, byte / 2);
  }
};

// A code is an exponent. The smallest is a subnormal, and the largest, infinity here, is NaN.
template <>
struct ScalePair<formats::E8M0> {
  static __device__ __forceinline__ uint32_t stage(const QuantizedView&, uint32_t records,
                                                   int byte) {
    const uint32_t exponents = ptx::prmt(records, 0, byte == 0 ? 0x4140 : 0x4342) << 7;
    const uint32_t powers = __vmaxu2(exponents, 0x0040'0040);
    return ptx::fma_bf16x2(powers, 0, powers);
  }
};

template <>
struct ScalePair<formats::Int4Grid> {
  static __device__ __forceinline__ uint32_t stage(const QuantizedView& weights, uint32_t records,
                                                   int byte) {
    records >>= 8 * byte;
    if (weights.scales.dtype != RAGTILE_DTYPE_FLOAT16) return records;
    const float2 pair = ptx::unpack_halves<formats::Float16>(records);
    return ptx::pack_halves<formats::BFloat16>(pair.x, pair.y);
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

// A BF16 whose high byte is zero is its low byte times 2^-133, since the subnormals run on into the
// first binade. So both halves get the same byte and keep one nibble each, wherever it lies. One
// fused multiply-add then brings both to size and takes off the zero point, exactly.
template <>
class ElementDecoder<formats::Int4> {
  static constexpr float kToSize = 0x1p127F;

 public:
  static constexpr int kMmas = 2;
  static constexpr float kShrunkBy = 64;

  __device__ explicit ElementDecoder(bool high_first)
      : own_byte_(ptx::lane() % ptx::kRowLanes * 0x1111),
        nibbles_(ptx::opaque(high_first ? 0x000F'00F0 : 0x00F0'000F)),
        factors_(
            ptx::opaque(high_first ? pack(kToSize / 16, kToSize) : pack(kToSize, kToSize / 16))) {}

  static __device__ __forceinline__ uint32_t stage_zero_points(uint32_t records, int byte) {
    return ptx::mul_bf16x2(ptx::prmt(records, 0, 0x4140 + byte * 0x0101), pack(-kToSize, -kToSize));
  }

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int mma, uint32_t scale,
                                                        uint32_t zero_point) const {
    const auto pair = [&](uint32_t word) {
      const uint32_t tiny = ptx::prmt(word, 0, own_byte_) & nibbles_;
      return ptx::mul_bf16x2(ptx::fma_bf16x2(tiny, factors_, zero_point), scale);
    };
    return {pair(mma == 0 ? codes.x : codes.z), pair(mma == 0 ? codes.y : codes.w)};
  }

 private:
  static __device__ uint32_t pack(float low, float high) {
    return bits_of(low) >> 16 | bits_of(high);  // both are powers of two
  }

  uint32_t own_byte_;
  uint32_t nibbles_;
  uint32_t factors_;
};

template <class WeightFormat>
class Decoder<formats::BFloat16, WeightFormat> {
  using Elements = ElementDecoder<typename WeightFormat::Element>;

 public:
  using Format = WeightFormat;
  using Tables = NoTables;
  using Staged = uint32_t;

  static constexpr int kStagedK = min(2 * Format::kBlockColumns, 128);
  static constexpr float kShrunkBy = Elements::kShrunkBy;
  static constexpr int kMmaK = ptx::kMmaKBytes / sizeof(formats::BFloat16);
  static constexpr int kMmas = Elements::kMmas;  // in 16 bytes of codes

  __device__ Decoder(const Tables&, bool high_first) : elements_(high_first) {}

  static __device__ __forceinline__ Staged stage(const QuantizedView& weights, uint32_t records,
                                                 int byte) {
    return ScalePair<typename Format::Scale>::stage(weights, records, byte);
  }

  static __device__ __forceinline__ Staged stage_zero_points(uint32_t records, int byte) {
    return Elements::stage_zero_points(records, byte);
  }

  // A row's part of an MMA. `mma` counts from the first of the scales, and `codes` hold it.
  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int mma,
                                                        const auto& scales) const {
    const int k = mma * kMmaK;
    const auto own = [&](const auto& staged) {
      return ptx::repeat_half(staged.each[k / kStagedK], k % kStagedK / Format::kBlockColumns);
    };
    if constexpr (formats::HasZeroPoints<Format>) {
      return elements_.decode(codes, mma % kMmas, own(scales), own(scales.zero_points));
    } else {
      return elements_.decode(codes, mma % kMmas, own(scales));
    }
  }

  // A warp's first operand of an MMA. `codes_at(half, piece)` gives 16 bytes of the first or second
  // of a thread's rows, and `scales_of(half)` that row's scales.
  [[nodiscard]] __device__ __forceinline__ uint4 fragment(int mma, auto, auto codes_at,
                                                          auto scales_of) const {
    const uint2 upper = decode(codes_at(0, mma / kMmas), mma, scales_of(0));
    const uint2 lower = decode(codes_at(1, mma / kMmas), mma, scales_of(1));
    return {upper.x, lower.x, upper.y, lower.y};
  }

 private:
  Elements elements_;
};

template <>
class Decoder<formats::BFloat16, formats::Plain> {
 public:
  using Format = formats::Plain;
  using Tables = NoTables;
  struct Staged {};

  static constexpr float kShrunkBy = 1;
  static constexpr int kMmaK = ptx::kMmaKBytes / sizeof(formats::BFloat16);
  static constexpr int kStagedK = kMmaK;

  __device__ Decoder(const Tables&, bool) {}

  // `matrices_at(mma)` is the address that this lane gives ldmatrix.
  static __device__ __forceinline__ uint4 fragment(int mma, auto matrices_at, auto, auto) {
    return ptx::ldmatrix_x4(matrices_at(mma));
  }
};

}  // namespace ragtile::gpu
