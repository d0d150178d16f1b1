// A whole expert layer, and the checks that make it from a caller's arguments.
#pragma once

#include "ops/gemm.hpp"
#include "ops/moe/gating.hpp"
#include "ops/moe/interleaving.hpp"

namespace ragtile {

// One of an expert's two linear layers.
struct Projection {
  ragtile_format row_format;  // of the activations that it multiplies
  QuantizedView weights;
  View bias;

  [[nodiscard]] bool has_plain_rows() const { return row_format == RAGTILE_FORMAT_BFLOAT16; }
  [[nodiscard]] bool is_mixed_input() const { return ragtile::is_mixed_input(weights); }
};

struct Layer {
  View hidden;
  Projection gate_up;
  Projection down;
  View ids;
  View weights;
  View out;
  Gating gating;
  bool interleaved;
  int32_t max_sms;

  [[nodiscard]] int32_t experts() const { return down.weights.data.matrices; }
  [[nodiscard]] int32_t slots() const { return ids.rows * ids.columns; }
  [[nodiscard]] Interleaving interleaving() const {
    return {interleaved ? 0 : down.weights.columns};
  }
};

Gating check_gating(const ragtile_gating& gating);

// Leaves out `weights` and `out`, which the size of the workspace does not depend on.
Layer check_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                  const ragtile_quantized& down, const ragtile_tensor& topk_ids,
                  const ragtile_moe_ex_options& all_options);

// Adds those two to `layer`.
void check_combination(const ragtile_tensor& hidden, const ragtile_tensor& topk_weights,
                       const ragtile_tensor& out, Layer& layer);

// The caller gave `bytes` of workspace, and the layer's plan uses the first `needed`.
void check_workspace(const Layer& layer, void* workspace, size_t bytes, size_t needed);

}  // namespace ragtile
