#pragma once

#include "formats/arithmetic.hpp"

namespace ragtile::formats {

// Divides a block's elements by one step in three operations each: a product with the reciprocal,
// corrected once by its exact remainder. A quotient differs from true division only where it is too
// small or too large to change a code; tests/cpp/divider_test.cpp tries every step.
class Divider {
 public:
  // `step` is positive and finite, and `largest` bounds the dividends. Quotients are cut off near
  // `limit`, which must lie where the element type has saturated.
  RAGTILE_SHARED Divider(float step, float largest, float limit)
      : step_(step), extreme_(step < 0x1p-60F || step > 0x1p60F || largest > step * limit) {
    if (extreme_) {
      factor_ = step < 0x1p-60F ? 0x1p90F : step > 0x1p60F ? 0x1p-90F : 1;
      step_ *= factor_;
      bound_ = step_ * limit;
    }
    reciprocal_ = 1 / step_;
  }

  template <int kCount>
  RAGTILE_SHARED void divide(float (&values)[kCount]) const {
    if (extreme_) {  // bring every intermediate into FP32's normal range
      for (float& x : values) x = copysignf(lesser(fabsf(x) * factor_, bound_), x);
    }
    for (float& x : values) {
      const float estimate = x * reciprocal_;
      // Subtracting the excess, not adding the remainder, keeps the sign of -0.
      const float excess = fmaf(estimate, step_, -x);
      x = fmaf(-excess, reciprocal_, estimate);
    }
  }

 private:
  float step_;
  float reciprocal_;
  bool extreme_;
  float factor_ = 1;
  float bound_ = 0;
};

}  // namespace ragtile::formats
