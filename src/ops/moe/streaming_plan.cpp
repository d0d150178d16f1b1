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
    int32_t* const slot_rows = workspace_.take_integers(layer_.slots());
    const View inner =
        workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, layer_.slots(), layer_.down.weights.columns)
            .data;
    const View outputs =
        workspace_.take(RAGTILE_DTYPE_BFLOAT16, layer_.slots(), layer_.hidden.data.columns);

    const bool gemm_quantizes = layer_.tokens() <= 4 && layer_.slots() < layer_.experts();
    StreamingGemm first =
        product(layer_.gate_up, plan_tokens(layer_, gemm_quantizes, workspace_, ops_), inner);
    first.slots_per_row = layer_.top_k();
    first.slot_rows = slot_rows;
    first.is_gated = layer_.up_rows != UpRows::kNone;
    first.interleaving = layer_.interleaving();
    first.gating = layer_.gating;
    ops_.emplace_back(first);

    StreamingGemm second = product(layer_.down, activations(inner, first.is_gated), outputs);
    second.only_a_is_pending = true;
    ops_.emplace_back(second);

    ops_.emplace_back(
        EarlyCombine{{layer_.out, outputs, {slot_rows, layer_.top_k(), layer_.weights}}});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  BlockFp8View activations(const View& inner, bool are_applied) {
    const bool quantizes_first = !layer_.down.has_plain_rows() && layer_.slots() > layer_.experts();
    if (are_applied && !quantizes_first) return {inner};
    const BlockFp8View rows =
        workspace_.take_rows(layer_.down.row_format, inner.rows, inner.columns);
    if (are_applied) return plan_copy(inner, rows, ops_);
    plan_gate(layer_, inner, rows, ops_);
    return rows;
  }

  [[nodiscard]] StreamingGemm product(const Projection& projection, const BlockFp8View& rows,
                                      const View& out) const {
    return {.a_format = projection.row_format,
            .a = rows.data,
            .a_scales = rows.scales,
            .weights = projection.weights,
            .bias = projection.bias,
            .out = out,
            .ids = layer_.ids,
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
