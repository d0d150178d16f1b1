// `linear` and `route` in the C interface.
#include "api/calls.hpp"
#include "ops/dense/plan.hpp"

using namespace ragtile;
using namespace ragtile::api;

ragtile_status ragtile_linear_workspace_size(const ragtile_tensor* x,
                                             const ragtile_quantized* weight,
                                             const ragtile_linear_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    *bytes = plan_linear(required(x, "x"), required(weight, "weight"), {}, or_defaults(options), {})
                 .workspace_bytes;
  });
}

ragtile_status ragtile_linear(const ragtile_tensor* x, const ragtile_quantized* weight,
                              const ragtile_tensor* out, void* workspace, size_t workspace_bytes,
                              const ragtile_linear_options* options, void* stream) {
  return guarded([&] {
    const DensePlan plan =
        plan_linear(required(x, "x"), required(weight, "weight"), required(out, "out"),
                    or_defaults(options), GivenWorkspace{workspace, workspace_bytes});
    run_each(x->device, stream, plan.ops);
  });
}

ragtile_status ragtile_route_workspace_size(const ragtile_tensor* hidden,
                                            const ragtile_tensor* weight,
                                            const ragtile_route_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    *bytes = plan_route(required(hidden, "hidden"), required(weight, "weight"), {}, {},
                        or_defaults(options), {})
                 .workspace_bytes;
  });
}

ragtile_status ragtile_route(const ragtile_tensor* hidden, const ragtile_tensor* weight,
                             const ragtile_tensor* topk_weights, const ragtile_tensor* topk_ids,
                             void* workspace, size_t workspace_bytes,
                             const ragtile_route_options* options, void* stream) {
  return guarded([&] {
    const DensePlan plan =
        plan_route(required(hidden, "hidden"), required(weight, "weight"),
                   required(topk_weights, "topk_weights"), required(topk_ids, "topk_ids"),
                   or_defaults(options), GivenWorkspace{workspace, workspace_bytes});
    run_each(hidden->device, stream, plan.ops);
  });
}
