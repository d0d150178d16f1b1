#include "ops/moe/plan.hpp"

#include <utility>

namespace ragtile {
namespace {

// With more rows for an average expert, too many experts need a second chunk, which reads their
// weights again. That outweighs the batched plan's longer start soonest for large FP8 weights.
int32_t most_streaming_tokens(const Layer& layer, bool on_gpu) {
  const int32_t top_k = layer.top_k();
  if (!on_gpu || top_k == 0 || layer.experts() > StreamingGemm::kMostExperts) return 0;
  if (layer.has_own_routing() || layer.has_adapters()) return 0;
  const int64_t weight_count =
      int64_t{3} * layer.experts() * layer.hidden.data.columns * layer.down.weights.columns;
  const int rows_each = layer.gate_up.is_block_fp8() && weight_count > 500'000'000 ? 6 : 8;
  return min(rows_each * layer.experts(), StreamingGemm::kMostSlots) / top_k;
}

}  // namespace

LayerPlan plan_layer(const Layer& layer, void* workspace, bool on_gpu) {
  const int32_t most_streaming = most_streaming_tokens(layer, on_gpu);
  const bool streams = most_streaming > 0 && layer.tokens() <= most_streaming;
  return streams ? plan_streaming(layer, workspace) : plan_batched(layer, workspace, on_gpu);
}

size_t workspace_size(const Layer& layer, bool on_gpu) {
  const size_t own = plan_layer(layer, nullptr, on_gpu).workspace_bytes;
  const int32_t most_streaming = most_streaming_tokens(layer, on_gpu);
  if (layer.tokens() <= most_streaming) return own;
  Layer fewer = layer;
  fewer.hidden.data.rows = fewer.ids.view.rows = most_streaming;
  if (fewer.shared) fewer.shared->hidden.data.rows = most_streaming;
  return max(own, plan_layer(fewer, nullptr, on_gpu).workspace_bytes);
}

// A scatter costs once for each row. A gather costs again for each tile along N, but only if the
// tensor cores set the pace, and less beside a kernel that decodes to BF16.
bool gathering_pays(const View& tokens, const Groups& groups, int32_t columns,
                    bool decodes_to_bfloat16) {
  if (tokens.columns % kRowAlignment != 0 ||
      int64_t{tokens.rows} * tokens.columns > kMostGatheredElements)
    return false;
  const auto [most_rows_each, most_columns] =
      decodes_to_bfloat16 ? std::pair{32, 2560} : std::pair{64, 1024};
  return groups.total_rows <= most_rows_each * groups.count || columns <= most_columns;
}

BlockFp8View take_token_copy(const Experts& layer, Workspace& workspace) {
  const View& hidden = layer.hidden.data;
  return workspace.take_rows(layer.gate_up.row_format, hidden.rows, hidden.columns);
}

BlockFp8View plan_tokens(const Experts& layer, bool gemm_quantizes, const BlockFp8View& copy,
                         std::vector<LayerOp>& ops) {
  const View& hidden = layer.hidden.data;
  if (const View& scales = layer.hidden.scales; scales.present()) {
    if (copy.is_per_token()) return layer.hidden;
    const bool has_dense_rows = scales.rows == 1 || scales.row_stride == scales.columns;
    if (scales.column_stride == 1 && has_dense_rows) return layer.hidden;
    ops.emplace_back(Convert{scales, copy.scales});
    return {hidden, copy.scales};
  }
  const bool in_place = (gemm_quantizes || layer.gate_up.has_plain_rows()) &&
                        hidden.dtype == RAGTILE_DTYPE_BFLOAT16 && can_gather_from(hidden) &&
                        has_gemm_layout(hidden);
  return in_place ? BlockFp8View{hidden} : plan_copy(hidden, copy, ops);
}

BlockFp8View plan_copy(const View& rows, const BlockFp8View& copy, std::vector<LayerOp>& ops,
                       const Groups& groups) {
  if (!copy.scales.present()) {
    ops.emplace_back(Convert{rows, copy.data, groups});
  } else if (groups.kind == Groups::Kind::kCounts || copy.is_per_token()) {
    ops.emplace_back(QuantizingConvert{rows, copy, groups});
  } else {
    ops.emplace_back(QuantizeProblem::for_gemm(rows, copy));
  }
  return copy;
}

void plan_gate(const Experts& experts, const View& both, const BlockFp8View& out,
               std::vector<LayerOp>& ops, const Groups& groups) {
  const GatedValues gated{Halves::of(both, experts.up_rows), experts.gating};
  ops.push_back(out.scales.present() ? LayerOp(QuantizingGate{gated, out, groups})
                                     : Gate{gated, out.data, groups});
}

}  // namespace ragtile
