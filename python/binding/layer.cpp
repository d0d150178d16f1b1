// The expert layer, and its steps for the backward pass.
#include "api/internal.hpp"
#include "functions.hpp"
#include "tensors.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

// `fields` is the tuple that _native.pyi calls Gating.
ragtile_gating to_gating(const nb::tuple& fields) {
  return {static_cast<ragtile_activation>(nb::cast<int>(fields[0])), nb::cast<float>(fields[1]),
          nb::cast<float>(fields[2]), nb::cast<bool>(fields[3])};
}

// The workspace comes from PyTorch's allocator, which knows about streams and graphs.
void moe_into(nb::handle out, nb::handle hidden, const nb::tuple& gate_up, const nb::tuple& down,
              nb::handle topk_ids, nb::handle topk_weights, nb::handle gate_up_bias,
              nb::handle down_bias, const nb::tuple& gating, int32_t max_sms,
              const nb::callable& allocate) {
  const Tensor tokens = to_tensor(hidden, "hidden");
  const Quantized first = to_quantized(gate_up, "gate_up");
  const Quantized second = to_quantized(down, "down");
  const Tensor ids = to_tensor(topk_ids, "topk_ids");
  const MoeOptions options{to_gating(gating), to_tensor(gate_up_bias, "gate_up_bias"),
                           to_tensor(down_bias, "down_bias"), max_sms};
  const size_t bytes = moe_workspace_size(tokens, first, second, ids, options);
  const nb::object workspace = allocate(bytes);
  call(moe, tokens, first, second, ids, to_tensor(topk_weights, "topk_weights"),
       to_tensor(out, "out"), to_tensor(workspace, "workspace").data, bytes, options);
}

internal::SlotRouting to_routing(nb::handle places, nb::handle weights) {
  return {to_tensor(places, "places"), to_tensor(weights, "topk_weights")};
}

}  // namespace

void define_layer(nb::module_& module) {
  using nb::handle;
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("moe", moe_into, any, any, any, any, any, any, optional, optional, any, any, any);
  module.def("sort", [](handle ends, handle places, handle ids) {
    call(internal::sort, to_tensor(ids, "topk_ids"), to_tensor(ends, "ends"),
         to_tensor(places, "places"));
  });
  module.def(
      "scatter",
      [](handle out, handle out_scales, handle tokens, handle places, handle weights) {
        call(internal::scatter, to_tensor(tokens, "hidden"), to_routing(places, weights),
             to_tensor(out, "out"), to_tensor(out_scales, "out.scales"));
      },
      any, optional, any, any, optional);
  module.def(
      "combine",
      [](handle out, handle rows, handle places, handle weights) {
        call(internal::combine, to_tensor(rows, "rows"), to_routing(places, weights),
             to_tensor(out, "out"));
      },
      any, any, any, optional);
  module.def("slot_products", [](handle out, handle tokens, handle rows, handle places) {
    call(internal::slot_products, to_tensor(tokens, "dy"), to_tensor(rows, "rows"),
         to_routing(places, nb::none()), to_tensor(out, "out"));
  });
  module.def(
      "gate",
      [](handle out, handle both, handle dy, const nb::tuple& gating) {
        call(internal::gate, to_tensor(both, "rows"), to_tensor(dy, "dy"), to_gating(gating),
             to_tensor(out, "out"));
      },
      any, any, optional, any);
  module.def("guard", [](handle out, handle numbers, handle sample_now, handle sample_then) {
    call(internal::check_staleness, to_tensor(sample_now, "weight"),
         to_tensor(sample_then, "sample"), to_tensor(numbers, "offs"), to_tensor(out, "out"));
  });
}

}  // namespace ragtile::binding
