#include <utility>

#include "ops/moe/grouped_products.hpp"

namespace ragtile {
namespace {

class BatchedPlanner {
 public:
  BatchedPlanner(const Layer& layer, void* memory)
      : layer_(layer),
        workspace_(memory),
        sorted_(layer.has_own_routing() ? layer.sorted
                                        : SortedSlots{workspace_.take_integers(layer.experts()),
                                                      workspace_.take_integers(layer.slots())}) {}

  LayerPlan plan(bool on_gpu) && {
    const View shared_outputs = layer_.shared ? plan_shared(*layer_.shared, on_gpu) : View{};
    const Groups groups = sorted_.groups(layer_.experts(), layer_.slots());
    GroupedProducts products(layer_, groups, on_gpu, workspace_, ops_);
    const size_t first_half = workspace_.used();
    const Projection& gate_up = layer_.gate_up;
    const bool gathers =
        products.fuses() && gathering_pays(layer_.hidden.data, groups, gate_up.weights.data.rows,
                                           gate_up.decodes_to_bfloat16());
    if ((products.fuses() || gate_up.adapter.present()) && !layer_.has_own_routing()) {
      // Taken either way, so that more tokens never need less workspace.
      int32_t* const row_tokens = workspace_.take_integers(layer_.slots());
      if (gathers || gate_up.adapter.present()) sorted_.tokens = row_tokens;
    }
    if (!layer_.is_sorted) ops_.emplace_back(Sort{sorted_, layer_.ids});
    if (gathers) {
      const BlockFp8View copy = take_token_copy(layer_, workspace_);
      products.plan_first(plan_tokens(layer_, false, copy, ops_), sorted_.tokens);
    } else {
      products.plan_first(scatter_to(products.take_input_of(gate_up)), nullptr, sorted_.tokens);
    }
    workspace_.reuse_from(first_half);
    const View outputs =
        workspace_.take(RAGTILE_DTYPE_BFLOAT16, layer_.slots(), layer_.hidden.data.columns);
    products.plan_second(outputs);
    ops_.emplace_back(Combine{layer_.out, outputs, routing(layer_.weights), shared_outputs,
                              layer_.shared_weights});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  // With this many tokens, its products fill the GPU by themselves. Only its result stays.
  View plan_shared(const Experts& shared, bool on_gpu) {
    const View& hidden = shared.hidden.data;
    const View outputs = workspace_.take(RAGTILE_DTYPE_BFLOAT16, hidden.rows, hidden.columns);
    const size_t kept = workspace_.used();
    GroupedProducts products(shared, {.total_rows = hidden.rows}, on_gpu, workspace_, ops_);
    products.plan_first(plan_tokens(shared, false, take_token_copy(shared, workspace_), ops_));
    products.plan_second(outputs);
    workspace_.reuse_from(kept);
    return outputs;
  }

  [[nodiscard]] Routing routing(const View& weights = {}) const {
    return {sorted_.rows, layer_.top_k(), weights};
  }

  BlockFp8View scatter_to(const BlockFp8View& rows) {
    if (layer_.hidden.scales.present()) {
      ops_.emplace_back(CodeScatter{layer_.hidden, rows, routing()});
    } else if (rows.scales.present()) {
      ops_.emplace_back(QuantizingScatter{layer_.hidden.data, rows, routing()});
    } else {
      ops_.emplace_back(Scatter{layer_.hidden.data, rows.data, routing()});
    }
    return rows;
  }

  const Layer& layer_;
  Workspace workspace_;
  SortedSlots sorted_;
  std::vector<LayerOp> ops_;
};

}  // namespace

LayerPlan plan_batched(const Layer& layer, void* workspace, bool on_gpu) {
  return BatchedPlanner(layer, workspace).plan(on_gpu);
}

}  // namespace ragtile
