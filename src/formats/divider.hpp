#pragma once

#include "core/math.hpp"

namespace ragtile::formats {

// Divides a block's elements by one scale in three operations each: a product with the reciprocal,
// corrected once by its exact remainder. A quotient differs from true division only where it is too
// small or too large to change a code; tests/cpp/divider_test.cpp tries every divisor.
class Divider {
 public:
  // `divisor` is positive and finite, and `amax` bounds the dividends. Quotients are cut off near
  // `limit`, which must lie where the element type has saturated.
  RAGTILE_HOST_DEVICE Divider(float divisor, float amax, float limit)
      : divisor_(divisor),
        extreme_(divisor < 0x1p-60F || divisor > 0x1p60F || amax > divisor * limit) {
    if (extreme_) {
      factor_ = divisor < 0x1p-60F ? 0x1p90F : divisor > 0x1p60F ? 0x1p-90F : 1;
      divisor_ *= factor_;
      bound_ = divisor_ * limit;
    }
    reciprocal_ = 1 / divisor_;
  }

  template <int kCount>
  RAGTILE_HOST_DEVICE void divide(float (&values)[kCount]) const {
    if (extreme_) {  // bring every intermediate into FP32's normal range
      for (float& x : values) x = copysignf(min(fabsf(x) * factor_, bound_), x);
    }
    for (float& x : values) {
      const float estimate = x * reciprocal_;
      // Subtracting the excess, not adding the remainder, keeps the sign of -0.
      const float excess = fmaf(estimate, divisor_, -x);
      x = fmaf(-excess, reciprocal_, estimate);
    }
  }

 private:
  float divisor_;
  float reciprocal_;
  bool extreme_;
  float factor_ = 1;
  float bound_ = 0;
};

}  // namespace ragtile::formats
