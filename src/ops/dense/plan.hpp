// The plans of `linear` and `route`.
#pragma once

#include "ops/dense/route.hpp"
#include "ops/moe/plan.hpp"

namespace ragtile {

// A dense product, whose rows `normalize` writes. A GPU may do both in one kernel.
struct Linear {
  static constexpr bool kGpuOnly = true;

  Normalize normalize;
  MGroupedGemm gemm;
};

// The choice alone, after a GEMM has made the logits.
struct HostChoice : Choice {
  static constexpr bool kCpuOnly = true;
};

using DenseOp = std::variant<Normalize, Convert, QuantizeProblem, QuantizingConvert, MGroupedGemm,
                             Linear, SplitFloats, Router, HostChoice>;

struct DensePlan {
  std::vector<DenseOp> ops;
  size_t workspace_bytes;
};

// The caller's memory. Without it, a plan only finds its size, and looks at no output.
struct GivenWorkspace {
  void* memory;
  size_t bytes;
};

DensePlan plan_linear(const ragtile_tensor& x, const ragtile_quantized& weight,
                      const ragtile_tensor& out, const ragtile_linear_options& options,
                      std::optional<GivenWorkspace> workspace);

DensePlan plan_route(const ragtile_tensor& hidden, const ragtile_tensor& weight,
                     const ragtile_tensor& topk_weights, const ragtile_tensor& topk_ids,
                     const ragtile_route_options& options, std::optional<GivenWorkspace> workspace);

}  // namespace ragtile
