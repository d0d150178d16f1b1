// `linear` and `route`.
#include <nanobind/stl/tuple.h>

#include "functions.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// As in ragtile/_ops/dense.py.
using Norm = std::tuple<TorchTensor, float, OptionalTensor>;
using Scoring = std::tuple<OptionalTensor, bool, bool, OptionalTensor, int32_t, int32_t, float>;

ragtile_norm to_norm(const std::optional<Norm>& norm, const OptionalTensor& sum) {
  if (!norm) return {};
  const auto& [weight, eps, residual] = *norm;
  return {to_tensor(weight, "norm.weight"), eps, to_tensor(residual, "norm.residual"),
          residual ? to_tensor(sum, "norm.sum") : Tensor{}};
}

// A batch of sequences must be contiguous. Python would take a microsecond for each view.
Tensor to_rows(const TorchTensor& given, const char* name) {
  const Tensor rows = to_tensor(given, name);
  if (rows.rank != 3) return rows;
  return tensor(rows.data, rows.dtype, {rows.shape[0] * rows.shape[1], rows.shape[2]}, rows.device);
}

TorchTensor run_linear(const AllocateBuffers& allocate, const TorchTensor& x_tensor,
                       const Operand& weight_operand, const OptionalTensor& bias,
                       int activation_format, const std::optional<Norm>& norm,
                       const OptionalTensor& sum) {
  const Tensor x = to_rows(x_tensor, "x");
  const Quantized weight = to_quantized(weight_operand, "weight");
  const LinearOptions options{to_tensor(bias, "bias"),
                              static_cast<ragtile_format>(activation_format), to_norm(norm, sum)};
  const size_t bytes = linear_workspace_size(x, weight, options);
  const auto [out, workspace] = nb::cast<Buffers>(allocate(bytes));
  call(linear, x, weight, to_rows(out, "out"), to_tensor(workspace, "workspace").data, bytes,
       options);
  return out;
}

void run_route(const AllocateWorkspace& allocate, const TorchTensor& weights,
               const TorchTensor& ids, const TorchTensor& hidden_tensor,
               const TorchTensor& weight_tensor, const Scoring& scoring,
               const std::optional<Norm>& norm, const OptionalTensor& sum,
               const std::optional<Operand>& normalized) {
  const Tensor hidden = to_tensor(hidden_tensor, "hidden");
  const Tensor weight = to_tensor(weight_tensor, "weight");
  const auto& [bias, is_sigmoid, renormalize, choice_bias, groups, top_groups, scale] = scoring;
  const RouteOptions options{
      .bias = to_tensor(bias, "bias"),
      .scoring = is_sigmoid ? RAGTILE_SCORING_SIGMOID : RAGTILE_SCORING_SOFTMAX,
      .keep_scores = !renormalize,
      .choice_bias = to_tensor(choice_bias, "choice_bias"),
      .groups = groups,
      .top_groups = top_groups,
      .scale = scale,
      .norm = to_norm(norm, sum),
      .normalized = normalized ? to_quantized(*normalized, "normalized") : Quantized{}};
  const size_t bytes = route_workspace_size(hidden, weight, options);
  const auto workspace = nb::cast<TorchTensor>(allocate(bytes));
  call(route, hidden, weight, to_tensor(weights, "topk_weights"), to_tensor(ids, "topk_ids"),
       to_tensor(workspace, "workspace").data, bytes, options);
}

}  // namespace

void define_dense(nb::module_& module) {
  module.def("linear", run_linear, "allocate"_a, "x"_a, "weight"_a, "bias"_a.none(),
             "activation_format"_a, "norm"_a.none() = nb::none(), "sum"_a.none() = nb::none());
  module.def("route", run_route, "allocate"_a, "weights"_a, "ids"_a, "hidden"_a, "weight"_a,
             "scoring"_a, "norm"_a.none() = nb::none(), "sum"_a.none() = nb::none(),
             "normalized"_a.none() = nb::none());
  module.attr("MAX_ROUTER_EXPERTS") = RAGTILE_MAX_ROUTER_EXPERTS;
}

}  // namespace ragtile::binding
