// ragtile._native: the library on PyTorch tensors. A function that fills a tensor takes it first.
#include <ragtile/ragtile.hpp>

#include "core/error.hpp"
#include "functions.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

void raise_as_python(const std::exception_ptr& thrown, void* layout_error) {
  const auto raise = [&](ragtile_status status, const char* message) {
    PyObject* type = PyExc_RuntimeError;
    if (status == RAGTILE_INVALID_VALUE) type = PyExc_ValueError;
    if (status == RAGTILE_INVALID_DTYPE) type = PyExc_TypeError;
    if (status == RAGTILE_INVALID_LAYOUT) type = static_cast<PyObject*>(layout_error);
    PyErr_SetString(type, message);
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error.status(), error.what());
  } catch (const Failure& failure) {
    raise(failure.status, failure.what());
  }
}

void define_errors(nb::module_& module) {
  const std::string name = std::string(PyModule_GetName(module.ptr())) + ".LayoutError";
  PyObject* layout_error = PyErr_NewException(name.c_str(), PyExc_ValueError, nullptr);
  if (layout_error == nullptr) throw nb::python_error();
  module.attr("LayoutError") = nb::handle(layout_error);
  nb::register_exception_translator(raise_as_python, layout_error);
}

}  // namespace
}  // namespace ragtile::binding

NB_MODULE(_native, module) {
  using namespace ragtile::binding;
  nb::set_leak_warnings(false);  // PyTorch may keep a weight cache alive past the exit
  define_errors(module);
  define_tables(module);
  define_operands(module);
  define_limits(module);
  define_quantize(module);
  define_gemm(module);
  define_dense(module);
  define_training(module);
  define_layer(module);
  define_layer_checks(module);
  define_expert_cache(module);
}
