// The quantizers.
#include "ops/quantize.hpp"

#include <sys/mman.h>

#include "functions.hpp"
#include "operands.hpp"
#include "ops/arguments.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

void quantize_into(const Operand& out, const TorchTensor& x, bool pow2_scales,
                   bool find_global_scale, bool zero_extend, bool search,
                   const OptionalTensor& importance) {
  call(quantize, to_tensor(x, "x"), to_quantized(out, "out"),
       QuantizeOptions{.pow2_scales = pow2_scales,
                       .find_global_scale = find_global_scale,
                       .zero_extend = zero_extend,
                       .method = search ? RAGTILE_QUANTIZE_SEARCH : RAGTILE_QUANTIZE_NEAREST,
                       .importance = to_tensor(importance, "importance"),
                       .keep_global_scale = !find_global_scale});
}

void check_importance_on_host(const TorchTensor& importance) {
  const Tensor tensor = to_tensor(importance, "importance");
  const Argument argument(tensor, "importance");
  argument.require_dtype({RAGTILE_DTYPE_FLOAT32});
  require(tensor.device.type == RAGTILE_DEVICE_CPU, argument, " must be on the CPU to be checked");
  check_importance_values(argument.view());
}

// Faulting in a new output page by page takes four times as long as decoding into it. As in NumPy,
// this is only a hint, given only for memory that we allocated.
void ask_for_huge_pages(const Tensor& output, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (output.device.type != RAGTILE_DEVICE_CPU || bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(output.data) % kHugePage;
  madvise(static_cast<char*>(output.data) + skipped, bytes - skipped, MADV_HUGEPAGE);
}

void dequantize_into(const TorchTensor& out, const Operand& q) {
  const Tensor output = to_tensor(out, "out");
  ask_for_huge_pages(output, nb::cast<size_t>(out.attr("nbytes")));
  call(dequantize, to_quantized(q, "q"), output);
}

}  // namespace

void define_quantize(nb::module_& module) {
  module.def("quantize", quantize_into, "out"_a, "x"_a, "pow2_scales"_a, "find_global_scale"_a,
             "zero_extend"_a, "search"_a = false, "importance"_a = nb::none());
  module.def("check_importance_values", check_importance_on_host, "importance"_a);
  module.def("dequantize", dequantize_into, "out"_a, "q"_a);
}

}  // namespace ragtile::binding
