// The expert layer of the C interface.
#include "api/calls.hpp"
#include "plan/layer.hpp"

namespace ragtile::api {
namespace {

plan::Layer checked_layer(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                          const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                          const ragtile_moe_options* options) {
  return plan::check_layer(required(hidden, "hidden"), required(gate_up, "gate_up"),
                           required(down, "down"), required(topk_ids, "topk_ids"),
                           or_defaults(options));
}

}  // namespace
}  // namespace ragtile::api

using namespace ragtile;
using namespace ragtile::api;

ragtile_status ragtile_moe_workspace_size(const ragtile_tensor* hidden,
                                          const ragtile_quantized* gate_up,
                                          const ragtile_quantized* down,
                                          const ragtile_tensor* topk_ids,
                                          const ragtile_moe_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    const plan::Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    *bytes = plan::plan_layer(layer, nullptr, !is_cpu(hidden->device)).workspace_bytes;
  });
}

ragtile_status ragtile_moe(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                           const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                           const ragtile_tensor* topk_weights, const ragtile_tensor* out,
                           void* workspace, size_t workspace_bytes,
                           const ragtile_moe_options* options, void* stream) {
  return guarded([&] {
    plan::Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    plan::check_combination(*hidden, required(topk_weights, "topk_weights"), required(out, "out"),
                            layer);
    const auto [steps, needed] = plan::plan_layer(layer, workspace, !is_cpu(hidden->device));
    plan::require(workspace_bytes >= needed, "workspace_bytes is ", workspace_bytes,
                  "; this call needs ", needed);
    plan::require(
        workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % plan::kAlignment == 0,
        "workspace is at ", workspace, "; it must start on a multiple of ", plan::kAlignment,
        " bytes, and not be null");
    if (layer.out.empty()) return;
    for (const plan::Step& step : steps) {
      std::visit([&](const auto& next) { run_on(hidden->device, stream, next); }, step);
    }
  });
}
