#include <utility>

#include "ops/moe/plan.hpp"
#include "ops/moe/workspace.hpp"

namespace ragtile {
namespace {

// The two products of the routed experts, or of the shared one, which has no ids.
//
// For FP8 rows, Hopper's GEMM can quantize the rows itself, but does so again for each tile. That
// costs less than another kernel only while an expert has a row or two, and not if a token's scale
// needs a pass of its own over the whole row.
class StreamingProducts {
 public:
  StreamingProducts(const Experts& experts, const ExpertIds& ids, int32_t rows,
                    Workspace& workspace)
      : experts_(experts),
        ids_(ids),
        inner_(
            workspace.take_rows(RAGTILE_FORMAT_BFLOAT16, rows, experts.down.weights.columns).data),
        outputs_(workspace.take(RAGTILE_DTYPE_BFLOAT16, rows, experts.hidden.data.columns)),
        token_copy_(take_token_copy(experts, workspace)),
        inner_copy_(workspace.take_rows(experts.down.row_format, rows, inner_.columns)) {}

  [[nodiscard]] const View& outputs() const { return outputs_; }

  BlockFp8View tokens(bool gemm_quantizes, std::vector<LayerOp>& ops) const {
    return plan_tokens(experts_, gemm_quantizes && !token_copy_.is_per_token(), token_copy_, ops);
  }

  [[nodiscard]] QuantizingGemm first(const BlockFp8View& tokens) const {
    StreamingGemm gemm = product(experts_.gate_up, tokens, inner_);
    gemm.is_gated = experts_.up_rows != UpRows::kNone;
    gemm.interleaving = experts_.interleaving();
    gemm.gating = experts_.gating;
    return {gemm, token_copy_};
  }

  // Adds what must run between the two.
  QuantizingGemm second(bool gemm_quantizes, std::vector<LayerOp>& ops) const {
    BlockFp8View rows{inner_};
    if (experts_.up_rows == UpRows::kNone) {
      plan_gate(experts_, inner_, rows = inner_copy_, ops);
    } else if (inner_copy_.scales.present() && !gemm_quantizes) {
      rows = plan_copy(inner_, inner_copy_, ops);
    }
    StreamingGemm gemm = product(experts_.down, rows, outputs_);
    gemm.only_a_is_pending = true;
    return {gemm, inner_copy_};
  }

 private:
  [[nodiscard]] StreamingGemm product(const Projection& projection, const BlockFp8View& rows,
                                      const View& out) const {
    return {.a_format = projection.row_format,
            .a = rows.data,
            .a_scales = rows.scales,
            .weights = projection.weights,
            .bias = projection.bias,
            .out = out,
            .ids = ids_,
            .matrices = experts_.matrix_numbers(),
            .max_sms = experts_.max_sms};
  }

  const Experts& experts_;
  ExpertIds ids_;
  View inner_;
  View outputs_;
  BlockFp8View token_copy_;
  BlockFp8View inner_copy_;
};

}  // namespace

LayerPlan plan_streaming(const Layer& layer, void* memory) {
  Workspace workspace(memory);
  std::vector<LayerOp> ops;
  ops.reserve(layer.shared ? 7 : 5);
  int32_t* const slot_rows = workspace.take_integers(layer.slots());
  const StreamingProducts routed(layer, layer.ids, layer.slots(), workspace);
  std::optional<StreamingProducts> shared;
  if (layer.shared) shared.emplace(*layer.shared, ExpertIds{}, layer.tokens(), workspace);

  const bool quantizes_tokens = layer.tokens() <= 4 && layer.slots() < layer.experts();
  const BlockFp8View tokens = routed.tokens(quantizes_tokens, ops);
  QuantizingGemm first = routed.first(tokens);
  first.gemm.slots_per_row = layer.top_k();
  first.gemm.slot_rows = slot_rows;
  if (shared) {
    const BlockFp8View rows =
        layer.shares_tokens() ? tokens : shared->tokens(quantizes_tokens, ops);
    ops.emplace_back(SharedStreaming{first, shared->first(rows)});
  } else {
    first.gemm.only_a_is_pending =
        !ops.empty() && std::holds_alternative<QuantizingConvert>(ops.back());
    ops.emplace_back(first);
  }

  const QuantizingGemm second = routed.second(layer.slots() <= layer.experts(), ops);
  if (shared) {
    ops.emplace_back(SharedStreaming{second, shared->second(layer.tokens() <= 8, ops)});
  } else {
    ops.emplace_back(second);
  }
  ops.emplace_back(EarlyCombine{{layer.out,
                                 routed.outputs(),
                                 {slot_rows, layer.top_k(), layer.weights},
                                 shared ? shared->outputs() : View{},
                                 layer.shared_weights}});
  return {std::move(ops), workspace.most_used()};
}

}  // namespace ragtile
