// The expert layer, and the row operations from which Python builds its backward pass.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "api/internal.hpp"
#include "functions.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// The result and the workspace, which come from PyTorch's allocator because it knows about streams
// and graphs.
using Buffers = std::pair<TorchTensor, TorchTensor>;
using Allocate = nb::typed<nb::callable, Buffers(size_t)>;

ragtile_gating to_gating(int activation, float clamp, float up_offset, bool interleaved) {
  return {static_cast<ragtile_activation>(activation), clamp, up_offset, interleaved};
}

// Both biases, the fields of ragtile_gating, `gated`, `max_sms` and `activation_format`.
using Options =
    std::tuple<OptionalTensor, OptionalTensor, int, float, float, bool, bool, int32_t, int>;

MoeExOptions to_options(const Options& options, const Quantized& hidden) {
  const auto& [gate_up_bias, down_bias, activation, clamp, up_offset, interleaved, gated, max_sms,
               activation_format] = options;
  return {
      .size = sizeof(MoeExOptions),
      .base = {to_gating(activation, clamp, up_offset, interleaved),
               to_tensor(gate_up_bias, "gate_up_bias"), to_tensor(down_bias, "down_bias"), max_sms},
      .activation_format = static_cast<ragtile_format>(activation_format),
      .ungated = !gated,
      .hidden_scales = hidden.scales};
}

TorchTensor run_moe(const Allocate& allocate, const Operand& hidden, const Operand& gate_up,
                    const Operand& down, const Options& common, const TorchTensor& topk_ids,
                    const TorchTensor& topk_weights, const OptionalTensor& expert_map) {
  const Quantized tokens = to_quantized(hidden, "hidden");
  const Tensor ids = to_tensor(topk_ids, "topk_ids");
  const Tensor weights = to_tensor(topk_weights, "topk_weights");
  const Quantized first = to_quantized(gate_up, "gate_up");
  const Quantized second = to_quantized(down, "down");
  MoeExOptions options = to_options(common, tokens);
  options.expert_map = to_tensor(expert_map, "expert_map");
  const size_t bytes = moe_ex_workspace_size(tokens.data, first, second, ids, options);
  const auto [out, workspace] = nb::cast<Buffers>(allocate(bytes));
  call(moe_ex, tokens.data, first, second, ids, weights, to_tensor(out, "out"),
       to_tensor(workspace, "workspace").data, bytes, options);
  return out;
}

TorchTensor run_masked_moe(const Allocate& allocate, const Operand& hidden, const Operand& gate_up,
                           const Operand& down, const Options& common, const TorchTensor& counts,
                           bool zero_tail) {
  const Quantized rows = to_quantized(hidden, "rows");
  const Quantized first = to_quantized(gate_up, "gate_up");
  const Quantized second = to_quantized(down, "down");
  MoeExOptions options = to_options(common, rows);
  options.keep_tail = !zero_tail;
  const size_t bytes = masked_moe_workspace_size(rows.data, first, second, options);
  const auto [out, workspace] = nb::cast<Buffers>(allocate(bytes));
  call(masked_moe, rows.data, first, second, to_tensor(counts, "counts"), to_tensor(out, "out"),
       to_tensor(workspace, "workspace").data, bytes, options);
  return out;
}

internal::SlotRouting to_routing(const TorchTensor& slot_rows, const OptionalTensor& weights = {}) {
  return {to_tensor(slot_rows, "slot_rows"), to_tensor(weights, "topk_weights")};
}

void sort(const TorchTensor& ends, const TorchTensor& slot_rows, const TorchTensor& ids) {
  call(internal::sort, to_tensor(ids, "topk_ids"), to_tensor(ends, "ends"),
       to_tensor(slot_rows, "slot_rows"));
}

void scatter(const TorchTensor& out, const TorchTensor& tokens, const TorchTensor& slot_rows,
             const OptionalTensor& weights) {
  call(internal::scatter, to_tensor(tokens, "hidden"), to_routing(slot_rows, weights),
       to_tensor(out, "out"), Tensor{});
}

void scatter_quantized(const Operand& out, const TorchTensor& tokens,
                       const TorchTensor& slot_rows) {
  const Quantized rows = to_quantized(out, "out");
  call(internal::scatter, to_tensor(tokens, "hidden"), to_routing(slot_rows), rows.data,
       rows.scales);
}

void combine(const TorchTensor& out, const TorchTensor& rows, const TorchTensor& slot_rows,
             const OptionalTensor& weights) {
  call(internal::combine, to_tensor(rows, "rows"), to_routing(slot_rows, weights),
       to_tensor(out, "out"));
}

void slot_products(const TorchTensor& out, const TorchTensor& tokens, const TorchTensor& rows,
                   const TorchTensor& slot_rows) {
  call(internal::slot_products, to_tensor(tokens, "dy"), to_tensor(rows, "rows"),
       to_routing(slot_rows), to_tensor(out, "out"));
}

void gate(const TorchTensor& out, const TorchTensor& both, const OptionalTensor& dy, int activation,
          float clamp, float up_offset, bool interleaved, bool gated) {
  call(internal::gate, to_tensor(both, "rows"), to_tensor(dy, "dy"),
       to_gating(activation, clamp, up_offset, interleaved), !gated, to_tensor(out, "out"));
}

}  // namespace

void define_layer(nb::module_& module) {
  module.def("moe", run_moe, "allocate"_a, "hidden"_a, "gate_up"_a, "down"_a, "options"_a,
             "topk_ids"_a, "topk_weights"_a, "expert_map"_a.none());
  module.def("masked_moe", run_masked_moe, "allocate"_a, "rows"_a, "gate_up"_a, "down"_a,
             "options"_a, "counts"_a, "zero_tail"_a);
  module.def("sort", sort, "ends"_a, "slot_rows"_a, "ids"_a);
  module.def("scatter", scatter, "out"_a, "tokens"_a, "slot_rows"_a, "weights"_a.none());
  module.def("scatter_quantized", scatter_quantized, "out"_a, "tokens"_a, "slot_rows"_a);
  module.def("combine", combine, "out"_a, "rows"_a, "slot_rows"_a, "weights"_a.none());
  module.def("slot_products", slot_products, "out"_a, "tokens"_a, "rows"_a, "slot_rows"_a);
  module.def("gate", gate, "out"_a, "both"_a, "dy"_a.none(), "activation"_a, "clamp"_a,
             "up_offset"_a, "interleaved"_a, "gated"_a);
}

}  // namespace ragtile::binding
