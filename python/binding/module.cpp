// ragtile._native: the C interface on PyTorch tensors. _native.pyi has the signatures.
#include <ragtile/ragtile.hpp>
#include <sys/mman.h>

#include <optional>

#include "tensors.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

// `parts` is the tuple that _native.pyi calls Parts.
Quantized to_quantized(const nb::tuple& parts, const char* name) {
  return {.format = static_cast<ragtile_format>(nb::cast<int>(parts[0])),
          .data = to_tensor(parts[1], name, ".data"),
          .scales = to_tensor(parts[2], name, ".scales"),
          .global_scale = to_tensor(parts[3], name, ".global_scale"),
          .scale_layout = static_cast<ragtile_scale_layout>(nb::cast<bool>(parts[4])),
          .nibble_order = static_cast<ragtile_nibble_order>(nb::cast<bool>(parts[5])),
          .columns = nb::cast<int64_t>(parts[6])};
}

void quantize_into(nb::handle x, const nb::tuple& out, bool pow2_scales, bool find_global_scale,
                   bool zero_extend) {
  const Tensor input = to_tensor(x, "x");
  const Quantized output = to_quantized(out, "out");
  void* stream = current_stream(input.device);
  const nb::gil_scoped_release released;
  quantize(input, output, {pow2_scales, find_global_scale, zero_extend}, stream);
}

// Faulting in a new output page by page takes four times as long as decoding into it. As in NumPy,
// this is only a hint, given only for memory that we allocated.
void ask_for_huge_pages(const Tensor& output, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (output.device.type != RAGTILE_DEVICE_CPU || bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(output.data) % kHugePage;
  madvise(static_cast<char*>(output.data) + skipped, bytes - skipped, MADV_HUGEPAGE);
}

void dequantize_into(const nb::tuple& q, nb::handle out) {
  const Quantized input = to_quantized(q, "q");
  const Tensor output = to_tensor(out, "out");
  void* stream = current_stream(output.device);
  ask_for_huge_pages(output, nb::cast<size_t>(out.attr("nbytes")));
  const nb::gil_scoped_release released;
  dequantize(input, output, stream);
}

void ungrouped_gemm(const Quantized& a, const Quantized& b, const Tensor&, const Tensor& out,
                    const GemmOptions& options, void* stream) {
  gemm(a, b, out, options, stream);
}

template <auto kMultiply>
void gemm_into(nb::handle out, nb::handle a_data, nb::handle a_scales, nb::handle b_data,
               nb::handle b_scales, nb::handle groups, nb::handle bias, bool zero_tail,
               bool validate, int32_t max_sms) {
  const Quantized a{RAGTILE_FORMAT_FP8_1X128, to_tensor(a_data, "a.data"),
                    to_tensor(a_scales, "a.scales")};
  const Quantized b{RAGTILE_FORMAT_FP8_128X128, to_tensor(b_data, "b.data"),
                    to_tensor(b_scales, "b.scales")};
  const Tensor numbers = to_tensor(groups, kMultiply == masked_grouped_gemm ? "counts" : "offs");
  const Tensor output = to_tensor(out, "out");
  const GemmOptions options{to_tensor(bias, "bias"), !zero_tail, validate, max_sms};
  void* stream = current_stream(output.device);
  const nb::gil_scoped_release released;
  kMultiply(a, b, numbers, output, options, stream);
}

template <auto kMultiply>
void define_gemm(nb::module_& module, const char* name) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def(name, gemm_into<kMultiply>, any, any, any, any, any, optional, optional, any, any,
             any);
}

// `side` is None, or the tuple that _native.pyi calls BlockFp8.
std::optional<Quantized> to_block_fp8(nb::handle side, const char* name) {
  if (side.is_none()) return std::nullopt;
  return Quantized{static_cast<ragtile_format>(nb::cast<int>(side[0])),
                   to_tensor(side[1], name, ".data"), to_tensor(side[2], name, ".scales")};
}

void quantize_both_ways_into(nb::handle x, nb::handle offs, nb::handle out, nb::handle transposed) {
  const Tensor input = to_tensor(x, "x");
  const Tensor ends = to_tensor(offs, "offs");
  const auto straight = to_block_fp8(out, "out");
  const auto turned = to_block_fp8(transposed, "transposed");
  void* stream = current_stream(input.device);
  const nb::gil_scoped_release released;
  quantize_both_ways(input, &ends, straight ? &*straight : nullptr, turned ? &*turned : nullptr, {},
                     stream);
}

void weight_gradient_into(nb::handle out, nb::handle dy_data, nb::handle dy_scales,
                          nb::handle x_data, nb::handle x_scales, nb::handle offs, int32_t max_sms,
                          bool accumulate) {
  const Quantized dy{RAGTILE_FORMAT_FP8_1X128, to_tensor(dy_data, "dy.data"),
                     to_tensor(dy_scales, "dy.scales")};
  const Quantized x{RAGTILE_FORMAT_FP8_128X128, to_tensor(x_data, "x.data"),
                    to_tensor(x_scales, "x.scales")};
  const Tensor ends = to_tensor(offs, "offs");
  const Tensor output = to_tensor(out, "out");
  void* stream = current_stream(output.device);
  const nb::gil_scoped_release released;
  weight_gradient(dy, x, ends, output, {.accumulate = accumulate, .max_sms = max_sms}, stream);
}

void bias_gradient_into(nb::handle out, nb::handle dy, nb::handle offs) {
  const Tensor input = to_tensor(dy, "dy");
  const Tensor ends = to_tensor(offs, "offs");
  const Tensor output = to_tensor(out, "out");
  void* stream = current_stream(output.device);
  const nb::gil_scoped_release released;
  bias_gradient(input, ends, output, stream);
}

void raise_as_python(const std::exception_ptr& thrown, void* layout_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.status() == RAGTILE_INVALID_VALUE) type = PyExc_ValueError;
    if (error.status() == RAGTILE_INVALID_DTYPE) type = PyExc_TypeError;
    if (error.status() == RAGTILE_INVALID_LAYOUT) type = static_cast<PyObject*>(layout_error);
    PyErr_SetString(type, error.what());
  }
}

}  // namespace
}  // namespace ragtile::binding

NB_MODULE(_native, module) {
  using namespace ragtile::binding;
  load_exchange_table(nb::module_::import_("torch").attr("Tensor"));
  PyObject* layout_error =
      PyErr_NewException("ragtile._native.LayoutError", PyExc_ValueError, nullptr);
  module.attr("LayoutError") = nb::handle(layout_error);
  nb::register_exception_translator(raise_as_python, layout_error);

  module.def("quantize", quantize_into);
  module.def("dequantize", dequantize_into);
  define_gemm<ragtile::grouped_gemm>(module, "grouped_gemm");
  define_gemm<ragtile::masked_grouped_gemm>(module, "masked_grouped_gemm");
  define_gemm<ungrouped_gemm>(module, "gemm");
  module.def("quantize_both_ways", quantize_both_ways_into, nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg().none());
  module.def("weight_gradient", weight_gradient_into);
  module.def("bias_gradient", bias_gradient_into);
  module.attr("VERSION") = ragtile_version();
  module.attr("CPU_INSTRUCTION_SET") = ragtile_cpu_instruction_set();
  module.attr("CUDA_ARCHITECTURES") = ragtile_cuda_architectures();
  module.attr("MAX_ROWS") = RAGTILE_MAX_ROWS;
  module.attr("MAX_COLUMNS") = RAGTILE_MAX_COLUMNS;
  module.attr("MAX_ELEMENTS") = RAGTILE_MAX_ELEMENTS;
}
