#pragma once

#include "formats/arithmetic.hpp"

namespace ragtile::formats {

// Divides a block's elements by one step, in three operations each: a product with the reciprocal,
// corrected once by its exact remainder. tests/cpp/divider_test.cpp holds it to true division.
class Divider {
 public:
  // Whether every intermediate that can affect a code stays in FP32's normal range.
  static RAGTILE_SHARED bool serves(float step, float largest) {
    const bool moderate = step >= 0x1p-60F && step <= 0x1p60F && largest <= 0x1p60F;
    return moderate || (largest == 0 && step == 0x1p-126F);
  }

  RAGTILE_SHARED explicit Divider(float step) : step_(step), reciprocal_(1 / step) {}

  RAGTILE_SHARED float operator()(float x) const {
    const float estimate = x * reciprocal_;
    // Subtracting the excess, not adding the remainder, keeps the sign of -0.
    const float excess = fmaf(estimate, step_, -x);
    return fmaf(-excess, reciprocal_, estimate);
  }

 private:
  float step_;
  float reciprocal_;
};

}  // namespace ragtile::formats
