// What an expert does between its two GEMMs: activation(gate) * (up + offset), after a clamp.
#pragma once

#include <numbers>

#include "core/math.hpp"

namespace ragtile {

struct GateAndUp {
  float gate;
  float up;
};

// Each activation is x * p(x). For exact GELU p is the normal distribution function, and for the
// others it is sigmoid(linear * x + cubic * x^3). The backend's `Math` has `exp2` and `reciprocal`.
struct Gating {
  bool exact_gelu;
  float linear;
  float cubic;
  float limit;  // infinity for none
  float up_offset;

  // Calls `use` with a copy whose kind is a compile-time constant, so that no element branches on
  // it.
  template <class Use>
  RAGTILE_HOST_DEVICE void visit(Use use) const {
    if (exact_gelu) return use(Gating{true, 0, 0, limit, up_offset});
    if (cubic != 0 || is_finite(limit)) return use(Gating{false, linear, cubic, limit, up_offset});
    use(Gating{false, linear, 0, INFINITY, up_offset});
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE float apply(GateAndUp input) const {
    const auto [gate, up] = clamped(input);
    return gate * probability<Math>(gate) * up;
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE GateAndUp derivatives(GateAndUp input) const {
    const auto [gate, up] = clamped(input);
    const float p = probability<Math>(gate);
    const float density = exact_gelu ? 0.39894228F * Math::exp2(-0.5F * kLog2E * gate * gate)
                                     : p * (1 - p) * fmaf(3 * cubic * gate, gate, linear);
    return {input.gate > limit ? 0 : fmaf(gate, density, p) * up,
            fabsf(input.up) > limit ? 0 : gate * p};
  }

 private:
  static constexpr float kLog2E = std::numbers::log2e_v<float>;

  // Comparisons, not fminf, so that NaN stays NaN.
  [[nodiscard]] RAGTILE_HOST_DEVICE GateAndUp clamped(GateAndUp input) const {
    const float up = fabsf(input.up) > limit ? copysignf(limit, input.up) : input.up;
    return {input.gate > limit ? limit : input.gate, up + up_offset};
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE float probability(float x) const {
    if (exact_gelu) return fmaf(0.5F, erff(0.70710678F * x), 0.5F);
    const float slope = cubic == 0 ? linear : fmaf(cubic * x, x, linear);
    return Math::reciprocal(1 + Math::exp2(x * (slope * -kLog2E)));
  }
};

}  // namespace ragtile
