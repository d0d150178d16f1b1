// The three M-grouped GEMMs. They share one signature, so that Python defines them in one way.
#include "functions.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

void ungrouped_gemm(const Quantized& a, const Quantized& b, const Tensor&, const Tensor& out,
                    const GemmOptions& options, void* stream) {
  gemm(a, b, out, options, stream);
}

void define(nb::module_& module, const char* name, decltype(&grouped_gemm) multiply,
            const char* groups_name) {
  module.def(
      name,
      [=](const TorchTensor& out, const Operand& a, const Operand& b, const OptionalTensor& groups,
          const OptionalTensor& bias, bool zero_tail, bool validate, int32_t max_sms) {
        call(multiply, to_quantized(a, "a"), to_quantized(b, "b"), to_tensor(groups, groups_name),
             to_tensor(out, "out"),
             GemmOptions{to_tensor(bias, "bias"), !zero_tail, validate, max_sms});
      },
      "out"_a, "a"_a, "b"_a, "groups"_a.none(), "bias"_a.none(), "zero_tail"_a, "validate"_a,
      "max_sms"_a);
}

}  // namespace

void define_gemm(nb::module_& module) {
  define(module, "grouped_gemm", grouped_gemm, "offs");
  define(module, "masked_grouped_gemm", masked_grouped_gemm, "counts");
  define(module, "gemm", ungrouped_gemm, "offs");
}

}  // namespace ragtile::binding
