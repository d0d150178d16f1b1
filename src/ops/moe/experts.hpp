// A stack of experts and their input, which the routed and the masked layer have in common.
#pragma once

#include "ops/arguments.hpp"
#include "ops/gemm.hpp"
#include "ops/moe/gating.hpp"
#include "ops/moe/interleaving.hpp"
#include "ops/moe/low_rank.hpp"

namespace ragtile {

// One of an expert's two linear layers.
struct Projection {
  ragtile_format row_format;  // of the activations that it multiplies
  QuantizedView weights;
  View bias;
  Adapter adapter = {};

  [[nodiscard]] bool has_plain_rows() const { return row_format == RAGTILE_FORMAT_BFLOAT16; }
  [[nodiscard]] bool decodes_to_bfloat16() const {
    return has_plain_rows() && weights.format != RAGTILE_FORMAT_BFLOAT16;
  }
  [[nodiscard]] bool is_block_fp8() const { return ragtile::is_block_fp8(weights); }

  [[nodiscard]] MGroupedGemm product(const BlockFp8View& rows, const View& out,
                                     const Groups& groups, int32_t max_sms) const {
    const GemmProblem gemm{.a = rows.data,
                           .a_scales = rows.scales,
                           .b = weights.data,
                           .b_scales = weights.scales,
                           .bias = bias,
                           .out = out,
                           .groups = groups,
                           .max_sms = max_sms};
    return {gemm, row_format, weights};
  }
};

struct Experts {
  BlockFp8View hidden;  // a plain one has no scales
  Projection gate_up;
  Projection down;
  Gating gating;
  UpRows up_rows;
  int32_t max_sms;
  View out;
  View preactivations;  // if present, gets the first GEMM's result for a backward pass
  View matrices;        // INT32 [1, 1, E], if the weights are a cache's slots; see Groups::matrices

  [[nodiscard]] int32_t experts() const {
    return matrices.present() ? matrices.columns : down.weights.data.matrices;
  }
  [[nodiscard]] bool has_adapters() const {
    return gate_up.adapter.present() || down.adapter.present();
  }
  [[nodiscard]] const int32_t* matrix_numbers() const { return matrices.at<int32_t>(0, 0, 0); }
  [[nodiscard]] int32_t widest() const {
    return max(gate_up.weights.data.rows, hidden.data.columns);
  }
  [[nodiscard]] Interleaving interleaving() const {
    return {up_rows == UpRows::kAfterGate ? down.weights.columns : 0};
  }
};

// The plain or quantized input. A quantized one has `scales`.
BlockFp8View check_hidden(const Argument& hidden, const ragtile_tensor& scales);

Gating check_gating(const ragtile_gating& gating);
UpRows check_up_rows(const ragtile_gating& gating, bool ungated);

// Leaves out `out`, which the size of the workspace does not depend on.
Experts check_experts(const Argument& hidden, const ragtile_quantized& gate_up,
                      const ragtile_quantized& down, const ragtile_moe_options& options);

// The shared expert that `options` may have, beside these.
std::optional<Experts> check_shared(const Argument& hidden, const Experts& routed,
                                    const ragtile_moe_options& options);

// Call it last, so that a caller who copies an operand does not do so in vain.
void check_layouts(const Argument& hidden, const ragtile_quantized& gate_up,
                   const ragtile_quantized& down);

// The caller gave `bytes` of workspace, and a plan uses the first `needed`.
class WorkspaceCheck {
 public:
  WorkspaceCheck(void* workspace, size_t bytes, size_t needed);

  void require_apart_from(const View& view, const char* name, const char* member = "") const;
  void require_apart_from(std::initializer_list<const Argument*> arguments) const;

 private:
  void* workspace_;
  size_t needed_;
};

}  // namespace ragtile
