// Chooses a block's scale, among the codes next to the usual one, for the least weighted squared
// error. Every multiply-add is explicit, so that each backend makes the same choice.
#pragma once

#include "formats/formats.hpp"

namespace ragtile::formats {

template <class Format>
concept Searchable = requires { Format::kSearchedCodes; };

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
    float ratios[kCandidates];
    float inverse_ratios[kCandidates];
    const float inverse_usual = 1 / usual_.value();
    for (int i = 0; i < kCandidates; ++i) {
      ratios[i] = candidate(i).value() * inverse_usual;
      inverse_ratios[i] = 1 / ratios[i];
      errors[i] = 0;
    }
    const float inverse_scale = 1 / effective_scale_;
    float energy = 0;
    for (int element = 0; element < kVectorLength; ++element) {
      const float x = fabsf(values[element]) * inverse_scale;
      energy = fmaf(x * importance[element], x, energy);
      for (int i = 0; i < kCandidates; ++i) {
        const float error = fmaf(-E2M1::round(x * inverse_ratios[i]), ratios[i], x);
        errors[i] = fmaf(error * importance[element], error, errors[i]);
      }
    }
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

  Scale usual_;
  float effective_scale_;
};

}  // namespace ragtile::formats
