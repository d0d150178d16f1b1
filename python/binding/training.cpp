// What `grouped_linear` needs besides the grouped GEMM.
#include "api/internal.hpp"
#include "functions.hpp"
#include "operands.hpp"
#include "ops/refresh.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

void quantize_both_ways_into(const std::optional<Operand>& out,
                             const std::optional<Operand>& transposed, const TorchTensor& x,
                             const OptionalTensor& offs) {
  const Tensor ends = to_tensor(offs, "offs");
  const Quantized first = out ? to_quantized(*out, "out") : Quantized{};
  const Quantized second = transposed ? to_quantized_as_is(*transposed, "transposed") : Quantized{};
  call(quantize_both_ways, to_tensor(x, "x"), &ends, out ? &first : nullptr,
       transposed ? &second : nullptr, QuantizeOptions{});
}

void requantize_transposed_into(const Operand& out, const Operand& weights) {
  call(requantize_transposed, to_quantized(weights, "weights"), to_quantized_as_is(out, "out"));
}

void weight_gradient_into(const TorchTensor& out, const Operand& dy, const Operand& x,
                          const TorchTensor& offs, bool accumulate, int32_t max_sms) {
  call(weight_gradient, to_quantized_as_is(dy, "dy"), to_quantized_as_is(x, "x"),
       to_tensor(offs, "offs"), to_tensor(out, "out"),
       WeightGradientOptions{.accumulate = accumulate, .max_sms = max_sms});
}

void bias_gradient_into(const TorchTensor& out, const TorchTensor& dy, const TorchTensor& offs) {
  call(bias_gradient, to_tensor(dy, "dy"), to_tensor(offs, "offs"), to_tensor(out, "out"));
}

void refresh(const Operand& out, const std::optional<Operand>& transposed,
             const TorchTensor& fingerprints, const Tensor& weight, const TorchDtype& rounding,
             bool reads_all, bool only_records) {
  const Quantized second = transposed ? to_quantized_as_is(*transposed, "transposed") : Quantized{};
  call(internal::refresh, weight, to_quantized(out, "out"), transposed ? &second : nullptr,
       to_tensor(fingerprints, "fingerprints"),
       internal::RefreshOptions{to_dtype(rounding), reads_all, only_records});
}

}  // namespace

void define_training(nb::module_& module) {
  module.def("quantize_both_ways", quantize_both_ways_into, "out"_a.none(), "transposed"_a.none(),
             "x"_a, "offs"_a.none());
  module.def("requantize_transposed", requantize_transposed_into, "out"_a, "weights"_a);
  module.def("weight_gradient", weight_gradient_into, "out"_a, "dy"_a, "x"_a, "offs"_a,
             "accumulate"_a, "max_sms"_a);
  module.def("bias_gradient", bias_gradient_into, "out"_a, "dy"_a, "offs"_a);
  // Reading a tensor looks like a write to PyTorch, so a cache keeps what it read. It owns no
  // memory.
  nb::class_<Tensor>(module, "WeightView")
      .def(
          "__init__",
          [](Tensor* view, const TorchTensor& weight) { *view = to_tensor(weight, "weight"); },
          "weight"_a);
  module.attr("STRIP_ROWS") = Refresh::kStripRows;
  module.def("refresh", refresh, "out"_a, "transposed"_a.none(), "fingerprints"_a, "weight"_a,
             "rounding"_a, "reads_all"_a, "only_records"_a);
}

}  // namespace ragtile::binding
