// Chooses a block's scale, among the codes next to the usual one, for the least weighted squared
// error. Every multiply-add is explicit, so that each backend makes the same choice.
#pragma once

#include <concepts>

#include "formats/block.hpp"

namespace ragtile::formats {

constexpr int kSearchVectorLength = 16;

// The caller holds kElements of the block. `sum_over_block` adds up what all its holders pass.
template <Searchable Format, int kElements, class SumOverBlock>
class ScaleSearch {
  using Scale = typename Format::Scale;
  static constexpr SearchedCodes kCodes = Format::kSearchedCodes;
  static constexpr int kUsual = kCodes.below;
  static constexpr int kCandidates = kCodes.below + 1 + kCodes.above;
  // Another scale must win by more than rounding can explain, so no block ever gets worse.
  static constexpr float kMargin = 0x1p-20F;
  static constexpr float kSubnormalMargin = 0x1p-140F;  // a tiny importance leaves few digits

 public:
  RAGTILE_HOST_DEVICE ScaleSearch(Scale usual, ScaleContext context, const float* values,
                                  const float* importance, SumOverBlock sum_over_block)
      : usual_(usual),
        effective_scale_(Format::effective_scale(usual, context)),
        importance_(importance),
        sum_over_block_(sum_over_block) {
    const float inverse = 1 / effective_scale_;
    for (int i = 0; i < kElements; ++i) magnitudes_[i] = fabsf(values[i]) * inverse;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Scale best() const {
    // Normal E4M3 scales are at most an eighth apart, so three of them can share a rounder.
    const bool close = std::same_as<Scale, E4M3> && candidate(0).value() >= E4M3::kLeastNormal;
    const int index = close ? least_error<min(kCandidates, 3)>() : least_error<1>();
    // Near FP32's limits, a decoded value is not the product that the errors take it for.
    return effective_scale_ >= 0x1p-120F && effective_scale_ <= 0x1p120F ? candidate(index)
                                                                         : usual_;
  }

 private:
  // Each vector has a sum of its own, as it has in a GPU's thread.
  static constexpr int kVectors = kElements / kSearchVectorLength;
  using Squares = float[kVectors];

  [[nodiscard]] RAGTILE_HOST_DEVICE Scale candidate(int index) const {
    return {static_cast<uint8_t>(min(max(usual_.code + index - kUsual, 1), Scale::kNan - 1))};
  }

  template <int kGroup>
  [[nodiscard]] RAGTILE_HOST_DEVICE int least_error() const {
    static_assert(kCandidates % kGroup == 0);
    Squares inputs = {};
    for (int i = 0; i < kElements; ++i) add_square(inputs, i, magnitudes_[i]);
    const float energy = total(inputs);
    const float inverse_usual = 1 / usual_.value();
    int best = kUsual;
    float least = float_of(kFloatInfinity);
#ifdef __CUDA_ARCH__
#pragma unroll 1  // unrolled, it takes twice the registers
#endif
    for (int first = 0; first < kCandidates; first += kGroup) {
      float ratios[kGroup];
      for (int i = 0; i < kGroup; ++i) ratios[i] = candidate(first + i).value() * inverse_usual;
      Squares errors[kGroup] = {};
      measure(ratios, errors);
      for (int i = 0; i < kGroup; ++i) {
        const bool is_usual = first + i == kUsual;
        const float sum = total(errors[i]);
        const float error = is_usual ? fmaf(-kMargin, energy, sum) - kSubnormalMargin : sum;
        if (error < least) {
          best = first + i;
          least = error;
        }
      }
    }
    return best;
  }

  // The errors of scales that are `ratios` times the usual one.
  template <int kGroup>
  RAGTILE_HOST_DEVICE void measure(const float (&ratios)[kGroup], Squares (&errors)[kGroup]) const {
    float inverses[kGroup];
    for (int member = 0; member < kGroup; ++member) inverses[member] = 1 / ratios[member];
    for (int i = 0; i < kElements; ++i) {
      // Past this limit, every member rounds to the greatest code.
      const float x = min(magnitudes_[i], ratios[0] * E2M1::kQuotientLimit);
      const float rounder = E2M1::rounder(x, inverses[kGroup / 2]);
      for (int member = 0; member < kGroup; ++member) {
        const float rounded = fmaf(x, inverses[member], rounder) - rounder;
        add_square(errors[member], i, fmaf(-rounded, ratios[member], magnitudes_[i]));
      }
    }
  }

  RAGTILE_HOST_DEVICE void add_square(Squares& squares, int element, float value) const {
    float& sum = squares[element / kSearchVectorLength];
    sum = fmaf(value * importance_[element], value, sum);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE float total(const Squares& squares) const {
    float sum = squares[0];
    for (int vector = 1; vector < kVectors; ++vector) sum += squares[vector];
    return sum_over_block_(sum);
  }

  Scale usual_;
  float effective_scale_;
  const float* importance_;
  SumOverBlock sum_over_block_;
  float magnitudes_[kElements];  // in units of the usual scale, so that no error overflows or
                                 // vanishes
};

template <class Format, int kElements, class SumOverBlock>
RAGTILE_HOST_DEVICE typename Format::Scale searched_scale(typename Format::Scale usual,
                                                          ScaleContext context, const float* values,
                                                          const float* importance,
                                                          SumOverBlock sum_over_block) {
  return ScaleSearch<Format, kElements, SumOverBlock>(usual, context, values, importance,
                                                      sum_over_block)
      .best();
}

}  // namespace ragtile::formats
