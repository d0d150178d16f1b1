#include <utility>

#include "ops/moe/grouped_products.hpp"

namespace ragtile {
namespace {

class BatchedPlanner {
 public:
  BatchedPlanner(const Layer& layer, void* memory)
      : layer_(layer),
        workspace_(memory),
        sort_{layer.ids, workspace_.take_integers(layer.experts()),
              workspace_.take_integers(layer.slots())} {}

  LayerPlan plan(bool on_gpu) && {
    const Groups groups{Groups::Kind::kEnds, layer_.experts(), layer_.slots(), 0, sort_.ends};
    GroupedProducts products(layer_, groups, on_gpu, workspace_, ops_);
    const size_t first_half = workspace_.used();
    const bool gathers = products.fuses() && gathering_pays();
    // Taken either way, so that more tokens never need less workspace.
    int32_t* const row_tokens =
        products.fuses() ? workspace_.take_integers(layer_.slots()) : nullptr;
    if (gathers) sort_.tokens = row_tokens;
    ops_.emplace_back(sort_);
    products.plan_first(gathers ? plan_tokens(layer_, false, workspace_, ops_)
                                : scatter_to(products.take_input_of(layer_.gate_up)),
                        sort_.tokens);
    workspace_.reuse_from(first_half);
    const View outputs =
        workspace_.take(RAGTILE_DTYPE_BFLOAT16, layer_.slots(), layer_.hidden.data.columns);
    products.plan_second(outputs);
    ops_.emplace_back(Combine{layer_.out, outputs, routing(layer_.weights)});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  [[nodiscard]] Routing routing(const View& weights = {}) const {
    return {sort_.rows, layer_.top_k(), weights};
  }

  // A scatter costs once for each row. A gather costs again for each tile along N, but only if the
  // tensor cores set the pace, and less beside the slower ones of BF16.
  [[nodiscard]] bool gathering_pays() const {
    const View& hidden = layer_.hidden.data;
    if (hidden.columns % kRowAlignment != 0 ||
        int64_t{hidden.rows} * hidden.columns > kMostGatheredElements)
      return false;
    const auto [most_rows_each, most_columns] =
        layer_.gate_up.has_plain_rows() ? std::pair{32, 2560} : std::pair{64, 1024};
    return layer_.slots() <= most_rows_each * layer_.experts() ||
           layer_.gate_up.weights.data.rows <= most_columns;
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
  Sort sort_;
  std::vector<LayerOp> ops_;
};

}  // namespace

LayerPlan plan_batched(const Layer& layer, void* workspace, bool on_gpu) {
  return BatchedPlanner(layer, workspace).plan(on_gpu);
}

}  // namespace ragtile
