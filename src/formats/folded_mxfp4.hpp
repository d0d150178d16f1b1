// MXFP4 weights as the FP8 tensor cores take them. The four blocks of a row in one k block share
// one FP32 scale, and each block's own exponent is folded into its codes, which become E4M3.
#pragma once

#include "formats/fp8_per_token.hpp"
#include "formats/mxfp4.hpp"
#include "formats/quantized_view.hpp"

namespace ragtile::formats {

struct FoldedMxfp4 {
  static constexpr int kBlocks = Fp8_1x128::kBlockColumns / Mxfp4::kBlockColumns;

  template <class Rows>
  static RAGTILE_HOST_DEVICE E8M0 top(E8M0 greatest) {
    return IsPerToken<Rows> ? Fp8PerToken::top_exponent(greatest) : greatest;
  }

  // A block with the top exponent is shifted up to the top of E4M3's range.
  static constexpr int kShift = 6;
  // How many binades below that block another may be and stay exact, and where it becomes zero.
  static constexpr int kMostExact = 14;
  static constexpr int kVanishes = 19;

  static RAGTILE_HOST_DEVICE float scale(E8M0 top) { return top.value() * power_of_two(-kShift); }

  // What a block's codes are multiplied by, before they are rounded to E4M3.
  static RAGTILE_HOST_DEVICE float code_factor(int binades_below) {
    return power_of_two(kShift - min(binades_below, kVanishes));
  }

  // Some writers give a block of zeros the scale 1, under which its neighbours could vanish. This
  // gives it the least scale. `exponents` has a byte for each block. It reads the codes from
  // memory, so callers ask only when a block would lose bits.
  static RAGTILE_HOST_DEVICE uint32_t without_zero_blocks(uint32_t exponents,
                                                          const QuantizedView& weights,
                                                          uint32_t matrix, uint32_t row,
                                                          int k_block) {
    constexpr int kBytes = Mxfp4::kBlockColumns / E2M1::kPerByte;
    const uint8_t* codes = weights.data.with_dense_rows().at<uint8_t>(matrix, row, 0);
    int byte = k_block * kBlocks * kBytes;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t own = 0xFF; own != 0; own <<= 8) {
      const int end = byte + kBytes;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      while (byte < min(end, weights.data.columns) && (codes[byte] & 0x77) == 0) ++byte;
      const bool is_nan = (exponents & own) == own;
      if (byte >= min(end, weights.data.columns) && !is_nan) exponents &= ~own;
      byte = end;
    }
    return exponents;
  }
};

}  // namespace ragtile::formats
