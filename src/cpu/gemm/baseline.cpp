#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

struct Baseline {
  static constexpr int kLanes = kChains;
  static constexpr int kRegisters = 16;
  // Otherwise `multiply_add` calls the C library, and is avoided where that changes no bit.
#ifdef FP_FAST_FMAF
  static constexpr bool kFuses = true;
#else
  static constexpr bool kFuses = false;
#endif

  using Floats [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias]] = float;

  static Floats repeat(const float* four) { return *reinterpret_cast<const Floats*>(four); }
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                  fmaf(a[3], b[3], c[3])};
  }
  static Floats add_pairs(Floats a, Floats b) {
    return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
  }
};

}  // namespace

void multiply_with_baseline(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
  Multiplier<Baseline>(problem, block, scratch).run();
}

}  // namespace ragtile::cpu
