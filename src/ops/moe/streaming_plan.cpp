#include <utility>

#include "ops/moe/plan.hpp"
#include "ops/moe/workspace.hpp"

namespace ragtile {
namespace {

// For block FP8 a GEMM can quantize the rows itself, but does so again for each tile. That costs
// less than another kernel only while an expert has a row or two.
class StreamingPlanner {
 public:
  StreamingPlanner(const Layer& layer, void* memory) : layer_(layer), workspace_(memory) {
    ops_.reserve(5);
  }

  LayerPlan plan() && {
    const int32_t width = layer_.down.weights.columns;
    int32_t* const slot_rows = workspace_.take_integers(layer_.slots());
    const View gated = workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, layer_.slots(), width).data;
    const View outputs =
        workspace_.take(RAGTILE_DTYPE_BFLOAT16, layer_.slots(), layer_.hidden.columns);

    const bool gemm_quantizes = layer_.hidden.rows <= 4 && layer_.slots() < layer_.experts();
    StreamingGemm first =
        product(layer_.gate_up, plan_tokens(layer_, gemm_quantizes, workspace_, ops_), gated);
    first.slots_per_row = layer_.ids.columns;
    first.slot_rows = slot_rows;
    first.is_gated = true;
    first.interleaving = layer_.interleaving();
    first.gating = layer_.gating;
    ops_.emplace_back(first);

    StreamingGemm second = product(layer_.down, activations(gated), outputs);
    second.only_a_is_pending = true;
    ops_.emplace_back(second);

    ops_.emplace_back(
        EarlyCombine{{layer_.out, outputs, {slot_rows, layer_.ids.columns, layer_.weights}}});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  BlockFp8View activations(const View& gated) {
    const bool quantizes_first = !layer_.down.has_plain_rows() && layer_.slots() > layer_.experts();
    if (!quantizes_first) return {gated};
    return plan_copy(gated, workspace_.take_rows(layer_.down.row_format, gated.rows, gated.columns),
                     ops_);
  }

  [[nodiscard]] StreamingGemm product(const Projection& projection, const BlockFp8View& rows,
                                      const View& out) const {
    return {.a_format = projection.row_format,
            .a = rows.data,
            .a_scales = rows.scales,
            .weights = projection.weights,
            .bias = projection.bias,
            .out = out,
            .ids = {layer_.ids, layer_.experts()},
            .max_sms = layer_.max_sms};
  }

  const Layer& layer_;
  Workspace workspace_;
  std::vector<LayerOp> ops_;
};

}  // namespace

LayerPlan plan_streaming(const Layer& layer, void* workspace) {
  return StreamingPlanner(layer, workspace).plan();
}

}  // namespace ragtile
