// Chooses a block's scale, among those near the usual one, for the least weighted squared
// error. Every multiply-add is explicit, so that each backend makes the same choice.
#pragma once

#include <concepts>

#include "formats/int4.hpp"

namespace ragtile::formats {

constexpr int kSearchVectorLength = 16;

// Weighted sums of squares over a block, of which the caller holds kElements. `sum_over_block` adds
// up what all its holders pass.
template <int kElements, class SumOverBlock>
struct SquaredErrors {
  // Each vector has a sum of its own, as it has in a GPU's thread.
  static constexpr int kVectors = kElements / kSearchVectorLength;
  using Squares = float[kVectors];

  const float* importance;
  SumOverBlock sum_over_block;

  RAGTILE_HOST_DEVICE void add(Squares& squares, int element, float value) const {
    float& sum = squares[element / kSearchVectorLength];
    sum = fmaf(value * importance[element], value, sum);
  }

  // In pairs, as a GPU's threads add.
  [[nodiscard]] RAGTILE_HOST_DEVICE float total(Squares& squares) const {
    for (int step = 1; step < kVectors; step *= 2) {
      for (int vector = 0; vector < kVectors; vector += 2 * step)
        squares[vector] += squares[vector + step];
    }
    return sum_over_block(squares[0]);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE float energy(const float* values) const {
    Squares squares = {};
    for (int i = 0; i < kElements; ++i) add(squares, i, values[i]);
    return total(squares);
  }

  // Another scale must beat the usual one by more than rounding can explain, so that no block ever
  // gets worse.
  static RAGTILE_HOST_DEVICE float less_margin(float error, float energy) {
    constexpr float kSubnormalMargin = 0x1p-140F;  // a tiny importance leaves few digits
    return fmaf(-0x1p-20F, energy, error) - kSubnormalMargin;
  }
};

// Near FP32's limits, a decoded value is not the product that the errors take it for.
RAGTILE_HOST_DEVICE bool can_search_near(float effective_scale) {
  return effective_scale >= 0x1p-120F && effective_scale <= 0x1p120F;
}

// For one-byte scales, it tries the codes next to the usual one.
template <class Format, int kElements, class Errors>
class ScaleSearch {
  using Squares = typename Errors::Squares;
  using Scale = typename Format::Scale;
  static constexpr SearchedCodes kCodes = Format::kSearchedCodes;
  static constexpr int kUsual = kCodes.below;
  static constexpr int kCandidates = kCodes.below + 1 + kCodes.above;

 public:
  RAGTILE_HOST_DEVICE ScaleSearch(Scale usual, ScaleContext context, const float* values,
                                  Errors errors)
      : usual_(usual), effective_scale_(Format::effective_scale(usual, context)), errors_(errors) {
    const float inverse = 1 / effective_scale_;
    for (int i = 0; i < kElements; ++i) magnitudes_[i] = fabsf(values[i]) * inverse;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Scale best() const {
    // Normal E4M3 scales are at most an eighth apart, so three of them can share a rounder.
    const bool close = std::same_as<Scale, E4M3> && candidate(0).value() >= E4M3::kLeastNormal;
    const int index = close ? least_error<min(kCandidates, 3)>() : least_error<1>();
    return can_search_near(effective_scale_) ? candidate(index) : usual_;
  }

 private:
  [[nodiscard]] RAGTILE_HOST_DEVICE Scale candidate(int index) const {
    return {static_cast<uint8_t>(min(max(usual_.code + index - kUsual, 1), Scale::kNan - 1))};
  }

  template <int kGroup>
  [[nodiscard]] RAGTILE_HOST_DEVICE int least_error() const {
    static_assert(kCandidates % kGroup == 0);
    const float energy = errors_.energy(magnitudes_);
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
        const float sum = errors_.total(errors[i]);
        const float error = is_usual ? Errors::less_margin(sum, energy) : sum;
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
        errors_.add(errors[member], i, fmaf(-rounded, ratios[member], magnitudes_[i]));
      }
    }
  }

  Scale usual_;
  float effective_scale_;
  Errors errors_;
  float magnitudes_[kElements];  // in units of the usual scale, so no error overflows or vanishes
};

template <class Format, int kElements, class SumOverBlock>
RAGTILE_HOST_DEVICE typename Format::Scale searched_scale(typename Format::Scale usual,
                                                          ScaleContext context, const float* values,
                                                          const float* importance,
                                                          SumOverBlock sum_over_block) {
  using Errors = SquaredErrors<kElements, SumOverBlock>;
  return ScaleSearch<Format, kElements, Errors>(usual, context, values,
                                                {importance, sum_over_block})
      .best();
}

// For INT4, it tries the grids of a reach that is scaled in steps, from a sixteenth more to a
// little over a quarter less.
template <int kElements, class SumOverBlock>
RAGTILE_HOST_DEVICE Int4Grid searched_grid(Int4Grid usual, Reach reach, bool symmetric,
                                           const float* values, const float* importance,
                                           SumOverBlock sum_over_block) {
  using Errors = SquaredErrors<kElements, SumOverBlock>;
  const Errors errors{importance, sum_over_block};
  const float inverse_usual = 1 / usual.scale;
  float quotients[kElements];
  for (int i = 0; i < kElements; ++i) quotients[i] = values[i] * inverse_usual;
  const float energy = errors.energy(quotients);

  Int4Grid best = usual;
  float least = float_of(kFloatInfinity);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int step = -4; step < 20; ++step) {
    const float factor = static_cast<float>(64 - step) / 64;
    const Int4Grid grid =
        Int4Grid::spanning({reach.below * factor, reach.above * factor}, symmetric);
    const float ratio = grid.scale * inverse_usual;
    const float inverse = 1 / ratio;
    typename Errors::Squares squares = {};
    for (int i = 0; i < kElements; ++i) {
      const float code = Int4::biased_code(fmaf(quotients[i], inverse, grid.zero));
      errors.add(squares, i, fmaf((Int4::kRounder + grid.zero) - code, ratio, quotients[i]));
    }
    const float sum = errors.total(squares);
    const float error = step == 0 ? Errors::less_margin(sum, energy) : sum;
    if (error < least) {
      best = grid;
      least = error;
    }
  }
  return can_search_near(usual.scale) ? best : usual;
}

}  // namespace ragtile::formats
