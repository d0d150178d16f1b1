// Turns microscaled weights into wgmma's BF16 register operand. A code times its block's scale is
// exact in BF16.
//
// For each step of 16 along K, lane c of four needs elements 2c, 2c + 1, 2c + 8 and 2c + 9 of a
// row. All four read the same 16 bytes, and each picks out its own.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/threads.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu {

template <class Element>
class Decoder;

template <>
class Decoder<formats::E2M1> {
 public:
  static constexpr int kSteps = 2;  // in 16 bytes

  __device__ explicit Decoder(bool high_first)
      : own_byte_(0x4440 + ptx::lane() % ptx::kRowLanes),
        spread_(high_first ? 0x10'0001 : 0x1'0010) {}

  // A block's scale as `decode` takes it.
  static __device__ __forceinline__ uint32_t prepare(float scale) {
    return ptx::pack_halves<formats::BFloat16>(scale, scale);
  }

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int step,
                                                        uint32_t scale) const {
    return {pair(step == 0 ? codes.x : codes.z, scale), pair(step == 0 ? codes.y : codes.w, scale)};
  }

 private:
  // With its sign at a BF16's sign and its other bits across the lowest exponent bits and the first
  // of the mantissa, a code is its value times 2^-126, subnormals included. Multiplying by two set
  // bits makes two shifted copies in one instruction.
  [[nodiscard]] __device__ __forceinline__ uint32_t pair(uint32_t word, uint32_t scale) const {
    constexpr uint32_t kTwoTo126 = 0x7E80'7E80;
    const uint32_t nibbles = __byte_perm(word, 0, own_byte_) * spread_ & 0x00F0'00F0;
    const uint32_t tiny = nibbles * 0x104 & 0x81C0'81C0;
    return ptx::multiply_pairs(ptx::multiply_pairs(tiny, kTwoTo126), scale);
  }

  uint32_t own_byte_;
  uint32_t spread_;  // puts the even element at bit 4 and the odd one at bit 20
};

template <>
class Decoder<formats::E4M3> {
 public:
  static constexpr int kSteps = 1;

  __device__ explicit Decoder(bool) : own_bytes_(0x10 + ptx::lane() % ptx::kRowLanes * 0x22) {}

  static __device__ __forceinline__ uint32_t prepare(float scale) { return bits_of(scale); }

  [[nodiscard]] __device__ __forceinline__ uint2 decode(uint4 codes, int, uint32_t scale) const {
    return {pair(codes.x, codes.y, scale), pair(codes.z, codes.w, scale)};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint32_t pair(uint32_t low, uint32_t high,
                                                         uint32_t scale) const {
    float values[4];
    ptx::decode_word(formats::E4M3{}, __byte_perm(low, high, own_bytes_), values);
    return ptx::pack_halves<formats::BFloat16>(values[0] * float_of(scale),
                                               values[1] * float_of(scale));
  }

  uint32_t own_bytes_;
};

}  // namespace ragtile::gpu
