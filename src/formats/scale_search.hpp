// Chooses a block's scale, among the codes next to the usual one, for the least weighted squared
// error. Every multiply-add is explicit, so that each backend makes the same choice.
#pragma once

#include <concepts>

#include "formats/formats.hpp"

namespace ragtile::formats {

template <Searchable Format>
class ScaleSearch {
  using Scale = typename Format::Scale;
  static constexpr SearchedCodes kCodes = Format::kSearchedCodes;
  static constexpr int kUsual = kCodes.below;

 public:
  static constexpr int kVectorLength = 16;
  static constexpr int kCandidates = kCodes.below + 1 + kCodes.above;

  // One for each candidate. A block's errors are the sums of its vectors' errors.
  using Errors = float[kCandidates];
  using Floats = float[kVectorLength];

  RAGTILE_HOST_DEVICE ScaleSearch(Scale usual, ScaleContext context)
      : usual_(usual), effective_scale_(Format::effective_scale(usual, context)) {}

  // Errors are in units of the usual scale, so they neither overflow nor vanish.
  RAGTILE_HOST_DEVICE void measure(const Floats& values, const Floats& importance,
                                   Errors& errors) const {
    const float inverse_scale = 1 / effective_scale_;
    Floats magnitudes;
    for (int i = 0; i < kVectorLength; ++i) magnitudes[i] = fabsf(values[i]) * inverse_scale;
    if (std::same_as<Scale, E4M3> && candidate(0).value() >= E4M3::kLeastNormal) {
      measure_in_groups<min(kCandidates, 3)>(magnitudes, importance, errors);
    } else {
      measure_in_groups<1>(magnitudes, importance, errors);
    }
    const float energy = weighted_squares(magnitudes, importance);
    errors[kUsual] = fmaf(-kMargin, energy, errors[kUsual]) - kSubnormalMargin;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Scale best(const Errors& errors) const {
    // Near FP32's limits, a decoded value is not the product that `measure` takes it for.
    if (!(effective_scale_ >= 0x1p-120F && effective_scale_ <= 0x1p120F)) return usual_;
    int best = kUsual;
    float least = errors[kUsual];
    for (int i = 0; i < kCandidates; ++i) {
      if (errors[i] < least) {
        best = i;
        least = errors[i];
      }
    }
    return candidate(best);
  }

 private:
  // Another scale must win by more than rounding can explain, so no block ever gets worse.
  static constexpr float kMargin = 0x1p-20F;
  static constexpr float kSubnormalMargin = 0x1p-140F;  // a tiny importance leaves few digits

  [[nodiscard]] RAGTILE_HOST_DEVICE Scale candidate(int index) const {
    return {static_cast<uint8_t>(min(max(usual_.code + index - kUsual, 1), Scale::kNan - 1))};
  }

  static RAGTILE_HOST_DEVICE float weighted_squares(const Floats& values, const Floats& weights) {
    float sum = 0;
    for (int i = 0; i < kVectorLength; ++i) sum = fmaf(values[i] * weights[i], values[i], sum);
    return sum;
  }

  // Normal E4M3 scales are at most an eighth apart, so three of them can share a rounder.
  template <int kGroup>
  RAGTILE_HOST_DEVICE void measure_in_groups(const Floats& magnitudes, const Floats& importance,
                                             Errors& errors) const {
    static_assert(kCandidates % kGroup == 0);
    const float inverse_usual = 1 / usual_.value();
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int first = 0; first < kCandidates; first += kGroup) {
      float ratios[kGroup];
      float inverses[kGroup];
      for (int member = 0; member < kGroup; ++member) {
        ratios[member] = candidate(first + member).value() * inverse_usual;
        inverses[member] = 1 / ratios[member];
      }
      Floats residuals[kGroup];
      for (int i = 0; i < kVectorLength; ++i) {
        // Past this limit, every member rounds to the greatest code.
        const float x = min(magnitudes[i], ratios[0] * E2M1::kQuotientLimit);
        const float rounder = E2M1::rounder(x, inverses[kGroup / 2]);
        for (int member = 0; member < kGroup; ++member) {
          const float rounded = fmaf(x, inverses[member], rounder) - rounder;
          residuals[member][i] = fmaf(-rounded, ratios[member], magnitudes[i]);
        }
      }
      for (int member = 0; member < kGroup; ++member) {
        errors[first + member] = weighted_squares(residuals[member], importance);
      }
    }
  }

  Scale usual_;
  float effective_scale_;
};

}  // namespace ragtile::formats
