// MXFP4 weights as the FP8 tensor cores take them. The four blocks of a row in one k block share
// one FP32 scale, and each block's own exponent is folded into its codes, which become E4M3.
#pragma once

#include "formats/formats.hpp"

namespace ragtile::formats {

struct FoldedMxfp4 {
  static constexpr int kBlocks = Fp8_1x128::kBlockColumns / Mxfp4::kBlockColumns;

  // The block with the greatest exponent is shifted up to the top of E4M3's range.
  static constexpr int kShift = 6;
  // How many binades below that block another may be and stay exact, and where it becomes zero.
  static constexpr int kMostExact = 14;
  static constexpr int kVanishes = 19;

  static RAGTILE_HOST_DEVICE float scale(E8M0 greatest) {
    return greatest.value() * power_of_two(-kShift);
  }

  // What a block's codes are multiplied by, before they are rounded to E4M3.
  static RAGTILE_HOST_DEVICE float code_factor(int binades_below) {
    return power_of_two(kShift - min(binades_below, kVanishes));
  }
};

}  // namespace ragtile::formats
