#include "ops/moe/plan.hpp"

namespace ragtile {
namespace {

// With more rows for an average expert, too many experts need a second chunk, which reads their
// weights again. That outweighs the batched plan's longer start soonest for large FP8 weights.
int32_t most_streaming_tokens(const Layer& layer, bool on_gpu) {
  const int32_t top_k = layer.ids.columns;
  if (!on_gpu || top_k == 0 || layer.experts() > StreamingGemm::kMostExperts) return 0;
  const int64_t weight_count =
      int64_t{3} * layer.experts() * layer.hidden.columns * layer.down.weights.columns;
  const int rows_each = layer.gate_up.is_mixed_input() || weight_count <= 500'000'000 ? 8 : 6;
  return min(rows_each * layer.experts(), StreamingGemm::kMostSlots) / top_k;
}

bool can_gather_in_place(const View& rows) {
  return rows.dtype == RAGTILE_DTYPE_BFLOAT16 && rows.has_aligned_rows() &&
         rows.row_stride <= INT32_MAX && rows.rows * rows.row_stride <= kMostGatheredElements;
}

}  // namespace

LayerPlan plan_layer(const Layer& layer, void* workspace, bool on_gpu) {
  const int32_t most_streaming = most_streaming_tokens(layer, on_gpu);
  const bool streams = most_streaming > 0 && layer.ids.rows <= most_streaming;
  return streams ? plan_streaming(layer, workspace) : plan_batched(layer, workspace, on_gpu);
}

size_t workspace_size(const Layer& layer, bool on_gpu) {
  const size_t own = plan_layer(layer, nullptr, on_gpu).workspace_bytes;
  const int32_t most_streaming = most_streaming_tokens(layer, on_gpu);
  if (layer.ids.rows <= most_streaming) return max(own, size_t{kRowAlignment});  // never null
  Layer fewer = layer;
  fewer.hidden.rows = fewer.ids.rows = most_streaming;
  return max(own, plan_layer(fewer, nullptr, on_gpu).workspace_bytes);
}

BlockFp8View plan_tokens(const Layer& layer, bool gemm_quantizes, Workspace& workspace,
                         std::vector<LayerOp>& ops) {
  const View& hidden = layer.hidden;
  // The room is taken even if it is not used, so that any layout of `hidden` needs the same.
  const BlockFp8View copy =
      workspace.take_rows(layer.gate_up.row_format, hidden.rows, hidden.columns);
  const bool in_place =
      (gemm_quantizes || layer.gate_up.has_plain_rows()) && can_gather_in_place(hidden);
  return in_place ? BlockFp8View{hidden} : plan_copy(hidden, copy, ops);
}

BlockFp8View plan_copy(const View& rows, const BlockFp8View& copy, std::vector<LayerOp>& ops) {
  if (copy.scales.present()) {
    ops.emplace_back(
        QuantizeProblem{rows, {RAGTILE_FORMAT_FP8_1X128, rows.columns, copy.data, copy.scales}});
  } else {
    ops.emplace_back(Convert{rows, copy.data});
  }
  return copy;
}

}  // namespace ragtile
