#include <cfenv>

#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

struct Baseline {
  static constexpr int kLanes = kChains;
  static constexpr int kRegisters = 16;
  static constexpr int kInLane = 1;

  using Floats [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias]] = float;

  static Floats repeat(const float* four) { return *reinterpret_cast<const Floats*>(four); }
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                  fmaf(a[3], b[3], c[3])};
  }
  static Floats add_products(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
  static Floats add_pairs(Floats a, Floats b) {
    return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
  }
};

struct Unfused : Baseline {
  static Floats add_products(Floats a, Floats b, Floats c) { return a * b + c; }
};

// Where `fmaf` is no instruction, it takes dozens of times as long. Exact products give the same
// sums without it. Returns whether all were exact.
[[maybe_unused]] bool multiply_unfused(const MGroupedGemm& problem, const Block& block,
                                       Scratch& scratch) {
  const QuantizedView& weights = problem.weights;
  const bool has_long_factors =
      problem.a_format == RAGTILE_FORMAT_BFLOAT16 && weights.scales.dtype == RAGTILE_DTYPE_FLOAT32;
  if (has_long_factors) return false;
  std::feclearexcept(FE_ALL_EXCEPT);
  Multiplier<Unfused>(problem, block, scratch).run();
  return std::fetestexcept(FE_UNDERFLOW | FE_OVERFLOW) == 0;
}

}  // namespace

void multiply_with_baseline(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
#ifndef FP_FAST_FMAF
  if (multiply_unfused(problem, block, scratch)) return;
#endif
  Multiplier<Baseline>(problem, block, scratch).run();
}

}  // namespace ragtile::cpu
