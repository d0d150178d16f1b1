// The expert layer of the C interface.
#include "api/calls.hpp"
#include "ops/moe/plan.hpp"

namespace ragtile::api {
namespace {

Layer checked_layer(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                    const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                    const ragtile_moe_ex_options* options) {
  if (options != nullptr) {
    require(options->size == sizeof *options, "options.size is ", options->size,
            "; it must be sizeof(ragtile_moe_ex_options), which is ", sizeof *options,
            " in this release");
  }
  return check_layer(required(hidden, "hidden"), required(gate_up, "gate_up"),
                     required(down, "down"), required(topk_ids, "topk_ids"), or_defaults(options));
}

ragtile_moe_ex_options extended(const ragtile_moe_options* options) {
  return {.size = sizeof(ragtile_moe_ex_options), .base = or_defaults(options)};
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
  const ragtile_moe_ex_options all = extended(options);
  return ragtile_moe_ex_workspace_size(hidden, gate_up, down, topk_ids, &all, bytes);
}

ragtile_status ragtile_moe_ex_workspace_size(const ragtile_tensor* hidden,
                                             const ragtile_quantized* gate_up,
                                             const ragtile_quantized* down,
                                             const ragtile_tensor* topk_ids,
                                             const ragtile_moe_ex_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    const Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    *bytes = workspace_size(layer, !is_cpu(hidden->device));
  });
}

ragtile_status ragtile_moe(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                           const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                           const ragtile_tensor* topk_weights, const ragtile_tensor* out,
                           void* workspace, size_t workspace_bytes,
                           const ragtile_moe_options* options, void* stream) {
  const ragtile_moe_ex_options all = extended(options);
  return ragtile_moe_ex(hidden, gate_up, down, topk_ids, topk_weights, out, workspace,
                        workspace_bytes, &all, stream);
}

ragtile_status ragtile_moe_ex(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                              const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                              const ragtile_tensor* topk_weights, const ragtile_tensor* out,
                              void* workspace, size_t workspace_bytes,
                              const ragtile_moe_ex_options* options, void* stream) {
  return guarded([&] {
    Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    check_combination(*hidden, required(topk_weights, "topk_weights"), required(out, "out"), layer);
    const auto [ops, needed] = plan_layer(layer, workspace, !is_cpu(hidden->device));
    check_workspace(layer, workspace, workspace_bytes, needed);
    if (layer.out.empty()) return;
    for (const LayerOp& op : ops) {
      std::visit([&](const auto& next) { run_on(hidden->device, stream, next); }, op);
    }
  });
}
