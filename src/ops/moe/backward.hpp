// An expert layer's backward pass, and the checks that make it from a caller's arguments.
#pragma once

#include "ops/moe/layer.hpp"

namespace ragtile {

// The gradients of one of an expert's two linear layers. One that is not wanted is absent.
struct ProjectionGradients {
  View weights;
  bool accumulate;
  View bias;
  Adapter adapter;
};

struct BackwardPass {
  View dy;
  BlockFp8View hidden;               // absent unless `needs_hidden()`
  QuantizedView gate_up_transposed;  // absent unless `hidden_gradient` is wanted
  QuantizedView down_transposed;     // absent unless the pass goes past `down`
  View down_bias;
  Adapter gate_up_adapter;
  Adapter down_adapter;
  View weights;  // of the routing
  SortedSlots sorted;
  int32_t experts;
  View preactivations;
  Gating gating;
  UpRows up_rows;
  int32_t max_sms;

  View hidden_gradient;
  View router_gradient;
  ProjectionGradients gate_up;
  ProjectionGradients down;

  [[nodiscard]] int32_t slots() const { return preactivations.rows; }
  [[nodiscard]] int32_t inner() const {
    return preactivations.columns / (up_rows == UpRows::kNone ? 1 : 2);
  }
  [[nodiscard]] bool needs_hidden() const {
    return gate_up.weights.present() || gate_up.adapter.present();
  }
  [[nodiscard]] bool reaches_gate_up() const {
    return hidden_gradient.present() || needs_hidden() || gate_up.bias.present();
  }
  [[nodiscard]] bool goes_past_down() const {
    return reaches_gate_up() || router_gradient.present();
  }
};

// `hidden` may be absent, and either weights null.
struct BackwardArguments {
  const ragtile_tensor& dy;
  const ragtile_tensor& hidden;
  const ragtile_quantized* gate_up_transposed;
  const ragtile_quantized* down_transposed;
  const ragtile_tensor& topk_weights;
  const ragtile_moe_gradients& gradients;
  const ragtile_moe_options& options;
};

BackwardPass check_backward(const BackwardArguments& arguments);

// No gradient overlaps an input or another gradient, and the workspace overlaps none of them.
void check_workspace(const BackwardPass& pass, const WorkspaceCheck& workspace);

}  // namespace ragtile
