#include <utility>

#include "ops/moe/grouped_products.hpp"

namespace ragtile {

LayerPlan plan_layer(const MaskedLayer& layer, void* memory, bool on_gpu) {
  Workspace workspace(memory);
  std::vector<LayerOp> ops;
  GroupedProducts products(layer, layer.groups, on_gpu, workspace, ops);
  BlockFp8View rows = layer.hidden;
  if (!rows.scales.present()) {
    // The room is taken even if it is not used, so that any layout of `hidden` needs the same.
    const BlockFp8View copy = products.take_input_of(layer.gate_up);
    const bool in_place = rows.data.dtype == copy.data.dtype && has_gemm_layout(rows.data);
    if (!in_place) rows = plan_copy(rows.data, copy, ops, layer.groups);
  }
  products.plan_first(rows);
  products.plan_second(layer.out, layer.zero_tail);
  return {std::move(ops), workspace.most_used()};
}

size_t workspace_size(const MaskedLayer& layer, bool on_gpu) {
  return max(plan_layer(layer, nullptr, on_gpu).workspace_bytes,
             size_t{kRowAlignment});  // never null
}

}  // namespace ragtile
