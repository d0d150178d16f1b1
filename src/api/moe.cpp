// The expert layer of the C interface.
#include "api/calls.hpp"
#include "api/expert_cache.hpp"
#include "ops/moe/plan.hpp"

namespace ragtile::api {
namespace {

Layer checked_layer(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                    const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                    const ragtile_moe_options* options) {
  return check_layer(required(hidden, "hidden"), required(gate_up, "gate_up"),
                     required(down, "down"), required(topk_ids, "topk_ids"), or_defaults(options));
}

MaskedLayer checked_masked_layer(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                                 const ragtile_quantized* down,
                                 const ragtile_moe_options* options) {
  return check_masked_layer(required(hidden, "hidden"), required(gate_up, "gate_up"),
                            required(down, "down"), or_defaults(options));
}

BackwardPass checked_backward(const ragtile_tensor* dy, const ragtile_tensor* hidden,
                              const ragtile_quantized* gate_up_transposed,
                              const ragtile_quantized* down_transposed,
                              const ragtile_tensor* topk_weights,
                              const ragtile_moe_gradients* gradients,
                              const ragtile_moe_options* options) {
  return check_backward({required(dy, "dy"), or_defaults(hidden), gate_up_transposed,
                         down_transposed, required(topk_weights, "topk_weights"),
                         required(gradients, "gradients"), or_defaults(options)});
}

bool has_work(const Layer& layer) { return !layer.out.empty() || layer.has_own_routing(); }
bool has_work(const MaskedLayer& layer) { return !layer.out.empty(); }
bool has_work(const BackwardPass&) { return true; }  // with no tokens, it still writes zeros

// It has no operations if the layer has no work.
template <class AnyLayer>
std::vector<LayerOp> checked_plan(const AnyLayer& layer, ragtile_device device, void* workspace,
                                  size_t bytes) {
  auto [ops, needed] = plan_layer(layer, workspace, !is_cpu(device));
  check_workspace(layer, {workspace, bytes, needed});
  if (!has_work(layer)) ops.clear();
  return std::move(ops);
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
    const Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    *bytes = workspace_size(layer, !is_cpu(hidden->device));
  });
}

ragtile_status ragtile_moe(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                           const ragtile_quantized* down, const ragtile_tensor* topk_ids,
                           const ragtile_tensor* topk_weights, const ragtile_tensor* out,
                           void* workspace, size_t workspace_bytes,
                           const ragtile_moe_options* options, void* stream) {
  return guarded([&] {
    Layer layer = checked_layer(hidden, gate_up, down, topk_ids, options);
    check_combination(*hidden, required(topk_weights, "topk_weights"), required(out, "out"), layer);
    const ragtile_device device = hidden->device;
    const auto ops = checked_plan(layer, device, workspace, workspace_bytes);
    if (ops.empty()) return;
    const auto run_in_pool = [&](const Layer& moved) {
      run_each(device, stream, plan_layer(moved, workspace, !is_cpu(device)).ops);
    };
    if (!run_through_cache(layer, *gate_up, *down, stream, std::cref(run_in_pool)))
      run_each(device, stream, ops);
  });
}

ragtile_status ragtile_moe_backward_workspace_size(
    const ragtile_tensor* dy, const ragtile_tensor* hidden,
    const ragtile_quantized* gate_up_transposed, const ragtile_quantized* down_transposed,
    const ragtile_tensor* topk_weights, const ragtile_moe_gradients* gradients,
    const ragtile_moe_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    const BackwardPass pass = checked_backward(dy, hidden, gate_up_transposed, down_transposed,
                                               topk_weights, gradients, options);
    *bytes = plan_layer(pass, nullptr, !is_cpu(dy->device)).workspace_bytes;
  });
}

ragtile_status ragtile_moe_backward(const ragtile_tensor* dy, const ragtile_tensor* hidden,
                                    const ragtile_quantized* gate_up_transposed,
                                    const ragtile_quantized* down_transposed,
                                    const ragtile_tensor* topk_weights,
                                    const ragtile_moe_gradients* gradients, void* workspace,
                                    size_t workspace_bytes, const ragtile_moe_options* options,
                                    void* stream) {
  return guarded([&] {
    const BackwardPass pass = checked_backward(dy, hidden, gate_up_transposed, down_transposed,
                                               topk_weights, gradients, options);
    run_each(dy->device, stream, checked_plan(pass, dy->device, workspace, workspace_bytes));
  });
}

ragtile_status ragtile_masked_moe_workspace_size(const ragtile_tensor* hidden,
                                                 const ragtile_quantized* gate_up,
                                                 const ragtile_quantized* down,
                                                 const ragtile_moe_options* options,
                                                 size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    const MaskedLayer layer = checked_masked_layer(hidden, gate_up, down, options);
    *bytes = workspace_size(layer, !is_cpu(hidden->device));
  });
}

ragtile_status ragtile_masked_moe(const ragtile_tensor* hidden, const ragtile_quantized* gate_up,
                                  const ragtile_quantized* down, const ragtile_tensor* counts,
                                  const ragtile_tensor* out, void* workspace,
                                  size_t workspace_bytes, const ragtile_moe_options* options,
                                  void* stream) {
  return guarded([&] {
    MaskedLayer layer = checked_masked_layer(hidden, gate_up, down, options);
    check_counts_and_out(*hidden, required(counts, "counts"), required(out, "out"), layer);
    if (is_cpu(hidden->device)) check_groups(layer.groups);
    run_each(hidden->device, stream,
             checked_plan(layer, hidden->device, workspace, workspace_bytes));
  });
}
