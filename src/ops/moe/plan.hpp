// A plan is the list of operations that a backend runs for a layer, and the memory between them.
#pragma once

#include <variant>
#include <vector>

#include "ops/gemm.hpp"
#include "ops/moe/layer.hpp"
#include "ops/moe/row_ops.hpp"

namespace ragtile {

struct GatedOutput {
  View scales;
  Gating gating;
};

// An expert's first GEMM in block FP8, with the gating and the next quantizer in its epilogue.
// `b` is [G, 2 I, K], gate rows first, with I a multiple of 128. `out` is [1, M, I] in block FP8.
struct GatedGemm : GemmProblem {
  static constexpr bool kGpuOnly = true;  // the CPU gains nothing by fusing

  GatedOutput output;
};

using LayerOp = std::variant<Sort, Scatter, QuantizingScatter, MGroupedGemm, GatedGemm, Gate,
                             QuantizingGate, Combine>;

struct LayerPlan {
  std::vector<LayerOp> ops;
  size_t workspace_bytes;
};

// Sorts the slots by expert, and runs two grouped GEMMs. Every plan gives the same bits.
LayerPlan plan_batched(const Layer& layer, void* workspace, bool on_gpu);

}  // namespace ragtile
