// The two forms of an expert layer, and the checks that make them from a caller's arguments.
#pragma once

#include "ops/moe/expert_ids.hpp"
#include "ops/moe/experts.hpp"

namespace ragtile {

// A GEMM that gathers rows holds their offsets in 32 bits.
constexpr int64_t kMostGatheredElements = int64_t{1} << 34;

inline bool can_gather_from(const View& rows) {
  return rows.has_aligned_rows() && rows.row_stride <= INT32_MAX &&
         rows.rows * rows.row_stride <= kMostGatheredElements;
}

// Routes tokens to their experts, and sums the results.
struct Layer : Experts {
  ExpertIds ids;
  View weights;

  [[nodiscard]] int32_t tokens() const { return ids.view.rows; }
  [[nodiscard]] int32_t top_k() const { return ids.view.columns; }
  [[nodiscard]] int32_t slots() const { return tokens() * top_k(); }
};

// Takes rows that are already grouped by expert. `hidden` and `out` are [1, E * capacity, H].
struct MaskedLayer : Experts {
  Groups groups;
  bool zero_tail;
};

// Each form is checked in two steps. The first has all that the size of the workspace depends on.
Layer check_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                  const ragtile_quantized& down, const ragtile_tensor& topk_ids,
                  const ragtile_moe_ex_options& options);
void check_combination(const ragtile_tensor& hidden, const ragtile_tensor& topk_weights,
                       const ragtile_tensor& out, Layer& layer);

MaskedLayer check_masked_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                               const ragtile_quantized& down,
                               const ragtile_moe_ex_options& options);
void check_counts_and_out(const ragtile_tensor& hidden, const ragtile_tensor& counts,
                          const ragtile_tensor& out, MaskedLayer& layer);

void check_workspace(const Layer& layer, const WorkspaceCheck& workspace);
void check_workspace(const MaskedLayer& layer, const WorkspaceCheck& workspace);

}  // namespace ragtile
