// The operations of a router.
#pragma once

#include "ops/dense/norm.hpp"

namespace ragtile {

// Turns each token's logits into its experts and their weights, as ragtile_route_options says.
struct Choice {
  View logits;  // FP32 [1, T, E], contiguous, and still without the bias
  View bias;
  View choice_bias;
  bool is_sigmoid;
  bool renormalizes;
  int32_t groups;
  int32_t top_groups;
  float scale;
  View weights;
  View ids;

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t experts() const { return logits.columns; }
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t top_k() const { return ids.columns; }
  [[nodiscard]] RAGTILE_HOST_DEVICE bool limits_groups() const { return top_groups < groups; }

  // Logits order the experts as their scores do, and without the ties of scores that saturate.
  [[nodiscard]] RAGTILE_HOST_DEVICE bool ranks_by_logits() const { return !choice_bias.present(); }

  // What the chosen scores are multiplied by. The tiny term is DeepSeek's.
  [[nodiscard]] RAGTILE_HOST_DEVICE float factor(float sum_of_chosen) const {
    return renormalizes ? scale / (sum_of_chosen + 1e-20F) : scale;
  }

  static RAGTILE_HOST_DEVICE float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

  // An integer that orders as `value` does, with NaN the greatest. It is far above kLeftOut.
  static constexpr uint32_t kLeftOut = 0;
  static RAGTILE_HOST_DEVICE uint32_t key_of(float value) {
    const uint32_t bits = value == 0 ? 0 : bits_of(value);
    return is_nan(value) ? UINT32_MAX : bits >= kFloatSign ? ~bits : bits | kFloatSign;
  }
  static RAGTILE_HOST_DEVICE float value_of(uint32_t key) {
    return key == kLeftOut ? 0 : float_of(key >= kFloatSign ? key & ~kFloatSign : ~key);
  }
};

// The logits of BF16 operands with aligned rows, and the choice. If `normalize.x` is present, the
// rows are still to be made by that.
struct Router {
  static constexpr bool kGpuOnly = true;

  Normalize normalize;
  View rows;
  View weight;
  Choice choice;
};

// A wider float is nearly the sum of two BF16. This writes the high or the low one to each of a few
// ranges of columns, so that one BF16 product adds up all the pairs of parts that matter.
struct SplitFloats {
  View source;
  View out;  // `parts` ranges, side by side
  int32_t parts;
  int32_t low_part;  // which range gets the low parts, if any

  [[nodiscard]] RAGTILE_HOST_DEVICE View extent() const { return range(0); }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float high[Vectors::kLength];
    float low[Vectors::kLength];
    Vectors::load(source, row, column, high);
    for (int i = 0; i < Vectors::kLength; ++i) low[i] = high[i];
    Vectors::round_to_bfloat16(high);
    for (int i = 0; i < Vectors::kLength; ++i) low[i] -= high[i];
    for (int32_t part = 0; part < parts; ++part) {
      if (part == low_part) {
        Vectors::store(range(part), row, column, low);
      } else {
        Vectors::store(range(part), row, column, high);
      }
    }
  }

 private:
  [[nodiscard]] RAGTILE_HOST_DEVICE View range(int32_t part) const {
    return out.window(0, 0, part * (out.columns / parts), out.rows, out.columns / parts);
  }
};

}  // namespace ragtile
