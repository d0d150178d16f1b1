// The two forms of an expert layer, and the checks that make them from a caller's arguments.
#pragma once

#include "ops/moe/experts.hpp"
#include "ops/moe/row_ops.hpp"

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
  SortedSlots sorted;  // in the caller's memory, if it keeps the routing for a backward pass
  bool is_sorted;      // the caller has filled that in
  std::optional<Experts> shared;  // a stack of one
  View shared_weights;

  [[nodiscard]] bool has_own_routing() const { return sorted.ends != nullptr; }
  [[nodiscard]] bool shares_tokens() const {
    return shared && shared->gate_up.row_format == gate_up.row_format;
  }
  [[nodiscard]] int32_t tokens() const { return ids.view.rows; }
  [[nodiscard]] int32_t top_k() const { return ids.view.columns; }
  [[nodiscard]] int32_t slots() const { return tokens() * top_k(); }
  [[nodiscard]] View routing() const {
    return has_own_routing() ? sorted.packed(experts(), slots()) : View{};
  }
};

// Takes rows that are already grouped by expert. `hidden` and `out` are [1, E * capacity, H].
struct MaskedLayer : Experts {
  Groups groups;
  bool zero_tail;
};

// What a forward pass saves for its backward pass.
void check_routing(const Argument& routing, const Argument& neighbour);
void check_preactivations(const Argument& preactivations, const Argument& neighbour, int32_t slots,
                          int32_t columns);

// These ask nothing about where a tensor lies in memory. The checks below include them.
Layer check_layer_shapes(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                         const ragtile_quantized& down, const ragtile_tensor& topk_ids,
                         const ragtile_moe_options& options);
void check_routing_weights(const Argument& weights, const Argument& hidden, const Layer& layer);
Experts check_masked_shapes(const Argument& hidden, const ragtile_quantized& gate_up,
                            const ragtile_quantized& down, const ragtile_moe_options& options);
void check_counts(const Argument& counts, const Argument& hidden, const Experts& experts);

// Each form is checked in two steps. The first has all that the size of the workspace depends on.
Layer check_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                  const ragtile_quantized& down, const ragtile_tensor& topk_ids,
                  const ragtile_moe_options& options);
void check_combination(const ragtile_tensor& hidden, const ragtile_tensor& topk_weights,
                       const ragtile_tensor& out, Layer& layer);

MaskedLayer check_masked_layer(const ragtile_tensor& hidden, const ragtile_quantized& gate_up,
                               const ragtile_quantized& down, const ragtile_moe_options& options);
void check_counts_and_out(const ragtile_tensor& hidden, const ragtile_tensor& counts,
                          const ragtile_tensor& out, MaskedLayer& layer);

void check_workspace(const Layer& layer, const WorkspaceCheck& workspace);
void check_workspace(const MaskedLayer& layer, const WorkspaceCheck& workspace);

}  // namespace ragtile
