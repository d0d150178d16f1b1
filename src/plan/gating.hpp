// What an expert does between its two GEMMs: activation(gate) * (up + offset), after a clamp.
#pragma once

#include "formats/arithmetic.hpp"

namespace ragtile::plan {

struct GateAndUp {
  float gate;
  float up;
};

// Each activation is x * p(x). For exact GELU p is the normal distribution function, and for the
// others it is sigmoid(linear * x + cubic * x^3).
struct Gating {
  bool exact_gelu;
  float linear;
  float cubic;
  float limit;  // infinity for none
  float up_offset;

  [[nodiscard]] RAGTILE_SHARED float apply(GateAndUp input) const {
    const auto [gate, up] = prepared(input);
    return gate * passed(gate) * up;
  }

  [[nodiscard]] RAGTILE_SHARED GateAndUp derivatives(GateAndUp input) const {
    const auto [gate, up] = prepared(input);
    const float p = passed(gate);
    const float density = exact_gelu ? 0.39894228F * exponential(-0.5F * gate * gate)
                                     : p * (1 - p) * fmaf(3 * cubic * gate, gate, linear);
    return {input.gate > limit ? 0 : fmaf(gate, density, p) * up,
            fabsf(input.up) > limit ? 0 : gate * p};
  }

 private:
  // Comparisons, not fminf, so that NaN stays NaN.
  [[nodiscard]] RAGTILE_SHARED GateAndUp prepared(GateAndUp input) const {
    const float up = fabsf(input.up) > limit ? copysignf(limit, input.up) : input.up;
    return {input.gate > limit ? limit : input.gate, up + up_offset};
  }

  [[nodiscard]] RAGTILE_SHARED float passed(float x) const {
    if (exact_gelu) return fmaf(0.5F, erff(0.70710678F * x), 0.5F);
    return inverse(1 + exponential(-x * fmaf(cubic * x, x, linear)));
  }

  // The GPU's approximations are far finer than the BF16 that the result is rounded to.
#ifdef __CUDA_ARCH__
  static RAGTILE_SHARED float exponential(float x) { return __expf(x); }
  static RAGTILE_SHARED float inverse(float x) { return __fdividef(1, x); }
#else
  static RAGTILE_SHARED float exponential(float x) { return expf(x); }
  static RAGTILE_SHARED float inverse(float x) { return 1 / x; }
#endif
};

}  // namespace ragtile::plan
