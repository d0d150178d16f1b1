// What an expert does between its two GEMMs: activation(gate) * (up + offset), after a clamp.
#pragma once

#include <numbers>

#include "core/math.hpp"

namespace ragtile {

struct GateAndUp {
  float gate;
  float up;
};

// How an expert's first weights hold their gate and up rows.
enum class UpRows : uint8_t { kAfterGate, kInterleaved, kNone };

// Each activation is x * p(x). The backend's `Math` has `exp2` and `reciprocal`.
struct Gating {
  enum class Factor : uint8_t {
    kSigmoid,  // of linear * x + cubic * x^3
    kNormal,   // the normal distribution function, for exact GELU
    kRelu,
  };

  Factor factor;
  float linear;
  float cubic;
  float limit;  // infinity for none
  float up_offset;

  // Calls `use` with a copy whose kind is a compile-time constant, so that no element branches on
  // it.
  template <class Use>
  RAGTILE_HOST_DEVICE void visit(Use use) const {
    if (factor == Factor::kNormal) return use(Gating{Factor::kNormal, 0, 0, limit, up_offset});
    if (factor == Factor::kRelu) return use(Gating{Factor::kRelu, 0, 0, limit, up_offset});
    if (cubic != 0 || is_finite(limit))
      return use(Gating{Factor::kSigmoid, linear, cubic, limit, up_offset});
    use(Gating{Factor::kSigmoid, linear, 0, INFINITY, up_offset});
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE float apply(GateAndUp input) const {
    const auto [gate, up] = clamped(input);
    return gate * p_of<Math>(gate) * up;
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE GateAndUp derivatives(GateAndUp input) const {
    const auto [gate, up] = clamped(input);
    const float p = p_of<Math>(gate);
    return {input.gate > limit ? 0 : fmaf(gate, slope_of_p<Math>(gate, p), p) * up,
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
  [[nodiscard]] RAGTILE_HOST_DEVICE float p_of(float x) const {
    if (factor == Factor::kRelu) return x > 0 ? x : 0;
    if (factor == Factor::kNormal) return fmaf(0.5F, erff(0.70710678F * x), 0.5F);
    const float slope = cubic == 0 ? linear : fmaf(cubic * x, x, linear);
    return Math::reciprocal(1 + Math::exp2(x * (slope * -kLog2E)));
  }

  template <class Math>
  [[nodiscard]] RAGTILE_HOST_DEVICE float slope_of_p(float x, float p) const {
    if (factor == Factor::kRelu) return x > 0 ? 1 : 0;
    if (factor == Factor::kNormal) return 0.39894228F * Math::exp2(-0.5F * kLog2E * x * x);
    return p * (1 - p) * fmaf(3 * cubic * x, x, linear);
  }
};

}  // namespace ragtile
