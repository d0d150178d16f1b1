// A whole expert layer, as the list of what a backend must run and the memory between the steps.
#pragma once

#include <variant>
#include <vector>

#include "plan/problems.hpp"
#include "plan/steps.hpp"

namespace ragtile::plan {

struct Layer {
  View hidden;
  QuantizedView gate_up;
  QuantizedView down;
  View ids;
  View weights;
  View gate_up_bias;
  View down_bias;
  View out;
  Gating gating;
  bool interleaved;
  int32_t max_sms;
};

Gating check_gating(const ragtile_gating& gating);

// All but `weights` and `out`, which the size of the workspace does not depend on.
Layer check_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                  const ragtile_quantized& down, const ragtile_tensor& topk_ids,
                  const ragtile_moe_options& options);

void check_combination(const ragtile_tensor& hidden, const ragtile_tensor& topk_weights,
                       const ragtile_tensor& out, Layer& layer);

using Step = std::variant<Sort, Scatter, QuantizingScatter, GemmProblem, GatedGemmProblem,
                          DecodingGemmProblem, Gate, QuantizingGate, Combine>;

struct LayerPlan {
  std::vector<Step> steps;
  size_t workspace_bytes;
};

// `can_fuse` says whether the backend takes a GatedGemmProblem. Both ways give the same bits.
LayerPlan plan_layer(const Layer& layer, void* workspace, bool can_fuse);

}  // namespace ragtile::plan
