// ragtile._native: the C interface on PyTorch tensors. _native.pyi has the signatures.
#include <ragtile/ragtile.hpp>
#include <sys/mman.h>

#include "functions.hpp"
#include "tensors.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

void quantize_into(nb::handle x, const nb::tuple& out, bool pow2_scales, bool find_global_scale,
                   bool zero_extend) {
  call(quantize, to_tensor(x, "x"), to_quantized(out, "out"),
       QuantizeOptions{pow2_scales, find_global_scale, zero_extend});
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
  const Tensor output = to_tensor(out, "out");
  ask_for_huge_pages(output, nb::cast<size_t>(out.attr("nbytes")));
  call(dequantize, to_quantized(q, "q"), output);
}

void ungrouped_gemm(const Quantized& a, const Quantized& b, const Tensor&, const Tensor& out,
                    const GemmOptions& options, void* stream) {
  gemm(a, b, out, options, stream);
}

template <auto kMultiply>
void multiply(nb::handle out, const Quantized& a, const Quantized& b, nb::handle groups,
              nb::handle bias, GemmOptions options) {
  const Tensor numbers = to_tensor(groups, kMultiply == masked_grouped_gemm ? "counts" : "offs");
  options.bias = to_tensor(bias, "bias");
  call(kMultiply, a, b, numbers, to_tensor(out, "out"), options);
}

template <auto kMultiply>
void gemm_into(nb::handle out, nb::handle a_data, nb::handle a_scales, nb::handle b_data,
               nb::handle b_scales, nb::handle groups, nb::handle bias, bool zero_tail,
               bool validate, int32_t max_sms) {
  const Quantized a{RAGTILE_FORMAT_FP8_1X128, to_tensor(a_data, "a.data"),
                    to_tensor(a_scales, "a.scales")};
  const Quantized b{RAGTILE_FORMAT_FP8_128X128, to_tensor(b_data, "b.data"),
                    to_tensor(b_scales, "b.scales")};
  multiply<kMultiply>(out, a, b, groups, bias, {{}, !zero_tail, validate, max_sms});
}

template <auto kMultiply>
void decoding_gemm_into(nb::handle out, nb::handle a, const nb::tuple& b, nb::handle groups,
                        nb::handle bias, bool zero_tail, bool validate, int32_t max_sms) {
  multiply<kMultiply>(out, {RAGTILE_FORMAT_BFLOAT16, to_tensor(a, "a")}, to_quantized(b, "b"),
                      groups, bias, {{}, !zero_tail, validate, max_sms});
}

template <auto kMultiply>
void define_gemm(nb::module_& module, const char* name, const char* decoding_name) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def(name, gemm_into<kMultiply>, any, any, any, any, any, optional, optional, any, any,
             any);
  module.def(decoding_name, decoding_gemm_into<kMultiply>, any, any, any, optional, optional, any,
             any, any);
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
  define_gemm<ragtile::grouped_gemm>(module, "grouped_gemm", "decoding_grouped_gemm");
  define_gemm<ragtile::masked_grouped_gemm>(module, "masked_grouped_gemm",
                                            "decoding_masked_grouped_gemm");
  define_gemm<ungrouped_gemm>(module, "gemm", "decoding_gemm");
  define_training(module);
  define_layer(module);
  module.attr("VERSION") = ragtile_version();
  module.attr("CPU_INSTRUCTION_SET") = ragtile_cpu_instruction_set();
  module.attr("CUDA_ARCHITECTURES") = ragtile_cuda_architectures();
  module.attr("MAX_ROWS") = RAGTILE_MAX_ROWS;
  module.attr("MAX_COLUMNS") = RAGTILE_MAX_COLUMNS;
  module.attr("MAX_ELEMENTS") = RAGTILE_MAX_ELEMENTS;
}
