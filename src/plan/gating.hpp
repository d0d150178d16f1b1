// What an expert does between its two GEMMs: activation(gate) * (up + offset), after a clamp.
#pragma once

#include <numbers>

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

  // Calls `use` with an equal gating whose kind the compiler knows, so no element asks for it.
  template <class Use>
  RAGTILE_SHARED void visit(Use use) const {
    if (exact_gelu) return use(Gating{true, 0, 0, limit, up_offset});
    if (cubic != 0 || is_finite(limit)) return use(Gating{false, linear, cubic, limit, up_offset});
    use(Gating{false, linear, 0, INFINITY, up_offset});
  }

  [[nodiscard]] RAGTILE_SHARED float apply(GateAndUp input) const {
    const auto [gate, up] = prepared(input);
    return gate * passed(gate) * up;
  }

  [[nodiscard]] RAGTILE_SHARED GateAndUp derivatives(GateAndUp input) const {
    const auto [gate, up] = prepared(input);
    const float p = passed(gate);
    const float density = exact_gelu ? 0.39894228F * two_to(-0.5F * kLog2E * gate * gate)
                                     : p * (1 - p) * fmaf(3 * cubic * gate, gate, linear);
    return {input.gate > limit ? 0 : fmaf(gate, density, p) * up,
            fabsf(input.up) > limit ? 0 : gate * p};
  }

 private:
  static constexpr float kLog2E = std::numbers::log2e_v<float>;

  // Comparisons, not fminf, so that NaN stays NaN.
  [[nodiscard]] RAGTILE_SHARED GateAndUp prepared(GateAndUp input) const {
    const float up = fabsf(input.up) > limit ? copysignf(limit, input.up) : input.up;
    return {input.gate > limit ? limit : input.gate, up + up_offset};
  }

  [[nodiscard]] RAGTILE_SHARED float passed(float x) const {
    if (exact_gelu) return fmaf(0.5F, erff(0.70710678F * x), 0.5F);
    const float slope = cubic == 0 ? linear : fmaf(cubic * x, x, linear);
    return inverse(1 + two_to(x * (slope * -kLog2E)));
  }

  // The GPU's approximations are far finer than the BF16 that the result is rounded to.
#ifdef __CUDA_ARCH__
  static RAGTILE_SHARED float two_to(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static RAGTILE_SHARED float inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#else
  static RAGTILE_SHARED float two_to(float x) { return exp2f(x); }
  static RAGTILE_SHARED float inverse(float x) { return 1 / x; }
#endif
};

}  // namespace ragtile::plan
