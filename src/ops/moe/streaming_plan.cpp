#include <utility>

#include "ops/moe/plan.hpp"
#include "ops/moe/workspace.hpp"

namespace ragtile {
namespace {

// For block FP8, Hopper's GEMM can quantize the rows itself, but does so again for each tile. That
// costs less than another kernel only while an expert has a row or two.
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
    const BlockFp8View token_copy = take_token_copy(layer_, workspace_);
    const BlockFp8View inner_copy =
        workspace_.take_rows(layer_.down.row_format, inner.rows, inner.columns);

    const bool gemm_quantizes = layer_.tokens() <= 4 && layer_.slots() < layer_.experts();
    StreamingGemm first =
        product(layer_.gate_up, plan_tokens(layer_, gemm_quantizes, token_copy, ops_), inner);
    first.slots_per_row = layer_.top_k();
    first.slot_rows = slot_rows;
    first.is_gated = layer_.up_rows != UpRows::kNone;
    first.interleaving = layer_.interleaving();
    first.gating = layer_.gating;
    add(first, token_copy);

    StreamingGemm second =
        product(layer_.down, activations(inner, first.is_gated, inner_copy), outputs);
    second.only_a_is_pending = true;
    add(second, inner_copy);

    ops_.emplace_back(
        EarlyCombine{{layer_.out, outputs, {slot_rows, layer_.top_k(), layer_.weights}}});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  BlockFp8View activations(const View& inner, bool are_applied, const BlockFp8View& room) {
    if (!are_applied) {
      plan_gate(layer_, inner, room, ops_);
      return room;
    }
    const bool quantizes_first = room.scales.present() && layer_.slots() > layer_.experts();
    return quantizes_first ? plan_copy(inner, room, ops_) : BlockFp8View{inner};
  }

  void add(const StreamingGemm& gemm, const BlockFp8View& room) {
    const bool quantizes = room.scales.present() && !gemm.a_scales.present();
    ops_.push_back(quantizes ? LayerOp(QuantizingGemm{gemm, room}) : gemm);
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
