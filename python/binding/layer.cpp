// The expert layer, and the row operations that expert parallelism runs around it.
#include <nanobind/stl/tuple.h>

#include "api/internal.hpp"
#include "functions.hpp"
#include "layer_options.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

Tensor as_tensor(const OptionalTensor& tensor, const char* name) { return to_tensor(tensor, name); }

MoeOptions to_options(const LayerOptions& options, const Quantized& hidden) {
  MoeOptions result = to_moe_options(options, as_tensor);
  result.hidden_scales = hidden.scales;
  return result;
}

// The routing and the preactivations.
using Saved = std::pair<TorchTensor, OptionalTensor>;

void add_saved(const Saved& saved, MoeOptions& options) {
  options.routing = to_tensor(saved.first, "routing");
  options.preactivations = to_tensor(saved.second, "preactivations");
}

// Its two weights, and what multiplies its result.
using Shared = std::tuple<Operand, Operand, OptionalTensor>;

TorchTensor run_moe(const AllocateBuffers& allocate, const Operand& hidden, const Operand& gate_up,
                    const Operand& down, const LayerOptions& common, const TorchTensor& topk_ids,
                    const TorchTensor& topk_weights, const OptionalTensor& expert_map,
                    const std::optional<Shared>& shared, const std::optional<Saved>& saved,
                    bool is_sorted) {
  const Quantized tokens = to_quantized(hidden, "hidden");
  const Tensor ids = to_tensor(topk_ids, "topk_ids");
  const Tensor weights = to_tensor(topk_weights, "topk_weights");
  const Quantized first = to_quantized(gate_up, "gate_up");
  const Quantized second = to_quantized(down, "down");
  MoeOptions options = to_options(common, tokens);
  options.expert_map = to_tensor(expert_map, "expert_map");
  if (shared) {
    options.shared_gate_up = to_quantized(std::get<0>(*shared), "shared gate_up");
    options.shared_down = to_quantized(std::get<1>(*shared), "shared down");
    options.shared_weights = to_tensor(std::get<2>(*shared), "shared_weights");
  }
  if (saved) add_saved(*saved, options);
  options.is_sorted = is_sorted;
  const size_t bytes = moe_workspace_size(tokens.data, first, second, ids, options);
  const auto [out, workspace] = nb::cast<Buffers>(allocate(bytes));
  call(moe, tokens.data, first, second, ids, weights, to_tensor(out, "out"),
       to_tensor(workspace, "workspace").data, bytes, options);
  return out;
}

// The fields of ragtile_moe_gradients.
using Gradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                             OptionalTensor, OptionalTensor, bool, bool, Factors>;

MoeGradients to_gradients(const Gradients& gradients) {
  const auto& [hidden, weights, gate_up, down, gate_up_bias, down_bias, adds_gate_up, adds_down,
               factors] = gradients;
  const auto convert = [](const OptionalTensor& each) { return to_tensor(each, "a gradient"); };
  MoeGradients result{convert(hidden),       convert(weights),   convert(gate_up), convert(down),
                      convert(gate_up_bias), convert(down_bias), adds_gate_up,     adds_down};
  set_adapters(result, factors, as_tensor);
  return result;
}

void run_moe_backward(const AllocateWorkspace& allocate, const Gradients& wanted,
                      const TorchTensor& dy_tensor, const std::optional<Operand>& hidden,
                      const std::optional<Operand>& gate_up, const std::optional<Operand>& down,
                      const LayerOptions& common, const TorchTensor& topk_weights,
                      const Saved& saved) {
  const auto convert = [](const std::optional<Operand>& operand, const char* name) {
    return operand ? to_quantized(*operand, name) : Quantized{};
  };
  const Tensor dy = to_tensor(dy_tensor, "dy");
  const Tensor weights = to_tensor(topk_weights, "topk_weights");
  const Quantized tokens = convert(hidden, "hidden");
  const Quantized first = convert(gate_up, "gate_up");
  const Quantized second = convert(down, "down");
  const MoeGradients gradients = to_gradients(wanted);
  MoeOptions options = to_options(common, tokens);
  add_saved(saved, options);
  const size_t bytes =
      moe_backward_workspace_size(dy, &tokens.data, &first, &second, weights, gradients, options);
  const auto workspace = nb::cast<TorchTensor>(allocate(bytes));
  call(moe_backward, dy, &tokens.data, &first, &second, weights, gradients,
       to_tensor(workspace, "workspace").data, bytes, options);
}

TorchTensor run_masked_moe(const AllocateBuffers& allocate, const Operand& hidden,
                           const Operand& gate_up, const Operand& down, const LayerOptions& common,
                           const TorchTensor& counts, bool zero_tail) {
  const Quantized rows = to_quantized(hidden, "rows");
  const Quantized first = to_quantized(gate_up, "gate_up");
  const Quantized second = to_quantized(down, "down");
  MoeOptions options = to_options(common, rows);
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

void merge_runs(const TorchTensor& routing, const TorchTensor& counts) {
  call(internal::merge_runs, to_tensor(counts, "counts"), to_tensor(routing, "routing"));
}

void scatter(const Operand& out, const TorchTensor& tokens, const TorchTensor& slot_rows) {
  const Quantized rows = to_quantized(out, "out");
  call(internal::scatter, to_tensor(tokens, "hidden"), to_routing(slot_rows), rows.data,
       rows.scales);
}

void combine(const TorchTensor& out, const TorchTensor& rows, const TorchTensor& slot_rows,
             const OptionalTensor& weights) {
  call(internal::combine, to_tensor(rows, "rows"), to_routing(slot_rows, weights),
       to_tensor(out, "out"));
}

}  // namespace

void define_layer(nb::module_& module) {
  module.def("moe", run_moe, "allocate"_a, "hidden"_a, "gate_up"_a, "down"_a, "options"_a,
             "topk_ids"_a, "topk_weights"_a, "expert_map"_a.none(), "shared"_a.none() = nb::none(),
             "saved"_a.none() = nb::none(), "is_sorted"_a = false);
  module.def("moe_backward", run_moe_backward, "allocate"_a, "gradients"_a, "dy"_a,
             "hidden"_a.none(), "gate_up"_a.none(), "down"_a.none(), "options"_a, "topk_weights"_a,
             "saved"_a);
  module.def("masked_moe", run_masked_moe, "allocate"_a, "rows"_a, "gate_up"_a, "down"_a,
             "options"_a, "counts"_a, "zero_tail"_a);
  module.def("sort", sort, "ends"_a, "slot_rows"_a, "ids"_a);
  module.def("scatter", scatter, "out"_a, "tokens"_a, "slot_rows"_a);
  module.def("merge_runs", merge_runs, "routing"_a, "counts"_a);
  module.def("combine", combine, "out"_a, "rows"_a, "slot_rows"_a, "weights"_a.none());
}

}  // namespace ragtile::binding
