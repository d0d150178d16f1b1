#include "tensors.hpp"

#include <dlpack/dlpack.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <string>

#include "core/error.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

// The references are never released, because static destructors run after Python has ended.
struct Torch {
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle dtype_type;
  nb::handle get_num_threads;
  const DLPackExchangeAPI* exchange = nullptr;
};

Torch import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object capsule = module.attr("Tensor").attr("__dlpack_c_exchange_api__");
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw nb::python_error();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  if (header == nullptr) throw nb::import_error("this PyTorch does not offer version 1 of DLPack");
  const auto keep = [&](const char* name) { return nb::getattr(module, name).release(); };
  return {keep("Tensor"), nb::getattr(module.attr("nn"), "Parameter").release(), keep("dtype"),
          keep("get_num_threads"), reinterpret_cast<const DLPackExchangeAPI*>(header)};
}

// Imported on first use, so that the stub generator can load the module without PyTorch. The GIL
// guards it; a static initializer's own lock could deadlock with the GIL.
const Torch& torch() {
  static Torch imported;
  if (imported.exchange == nullptr) imported = import_torch();
  return imported;
}

struct Dtype {
  ragtile_dtype id;
  DLDataTypeCode code;
  uint8_t bits;
  const char* torch_name;
};

constexpr std::array kDtypes = {
    Dtype{RAGTILE_DTYPE_BFLOAT16, kDLBfloat, 16, "bfloat16"},
    Dtype{RAGTILE_DTYPE_FLOAT16, kDLFloat, 16, "float16"},
    Dtype{RAGTILE_DTYPE_FLOAT32, kDLFloat, 32, "float32"},
    Dtype{RAGTILE_DTYPE_FLOAT8_E4M3, kDLFloat8_e4m3fn, 8, "float8_e4m3fn"},
    Dtype{RAGTILE_DTYPE_FLOAT8_E8M0, kDLFloat8_e8m0fnu, 8, "float8_e8m0fnu"},
    Dtype{RAGTILE_DTYPE_UINT8, kDLUInt, 8, "uint8"},
    Dtype{RAGTILE_DTYPE_INT32, kDLInt, 32, "int32"},
    Dtype{RAGTILE_DTYPE_INT64, kDLInt, 64, "int64"}};

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

}  // namespace

bool is_torch_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr())) !=
         0;
}

bool is_torch_dtype(PyObject* object) { return nb::handle(object).type().is(torch().dtype_type); }

bool are_plain(const nb::tuple& arguments, bool wants_gradients) {  // NOLINT(misc-no-recursion)
  const auto name = [](const char* text) { return nb::handle(PyUnicode_InternFromString(text)); };
  static const std::array names = {name("requires_grad"), name("is_meta"), name("is_neg"),
                                   name("_is_zerotensor")};
  const auto& [requires_grad, is_meta, is_neg, is_zero] = names;
  const auto is_true = [](const nb::object& value) { return value.is(Py_True); };
  for (const nb::handle item : arguments) {
    if (item.type().is(torch().tensor_type) || item.type().is(torch().parameter_type)) {
      if (wants_gradients && is_true(item.attr(requires_grad))) return false;
      // The memory of these does not hold their values.
      if (is_true(item.attr(is_meta)) || is_true(item.attr(is_neg)()) ||
          is_true(item.attr(is_zero)())) {
        return false;
      }
    } else if (nb::isinstance<nb::tuple>(item)) {
      if (!are_plain(nb::borrow<nb::tuple>(item), wants_gradients)) return false;
    } else if (!item.is_none() && !nb::isinstance<nb::int_>(item) &&
               !nb::isinstance<nb::float_>(item) && !is_torch_dtype(item.ptr())) {
      return false;
    }
  }
  return true;
}

Tensor to_tensor(const TorchTensor& tensor, const char* name, const char* member) {
  DLTensor view;
  if (torch().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_TypeError, "%s%s is not a dense tensor in memory", name, member);
  }
  const auto* dtype = std::ranges::find_if(kDtypes, [&](const Dtype& candidate) {
    return candidate.code == view.dtype.code && candidate.bits == view.dtype.bits;
  });
  if (dtype == kDtypes.end()) {
    fail(RAGTILE_INVALID_DTYPE, name, member, " is ", text_of(nb::getattr(tensor, "dtype")),
         "; no ragtile function takes that dtype");
  }
  const DLDeviceType kind = view.device.device_type;
  if (kind != kDLCUDA && kind != kDLCPU) {
    fail(RAGTILE_INVALID_VALUE, name, member, " is on ", text_of(nb::getattr(tensor, "device")),
         "; it must be on cpu or cuda");
  }
  if (view.ndim > RAGTILE_MAX_RANK) {
    fail(RAGTILE_INVALID_VALUE, name, member, " has shape ",
         text_of(nb::list(nb::handle(nb::getattr(tensor, "shape")))), "; it must have at most ",
         RAGTILE_MAX_RANK, " dimensions");
  }

  Tensor result{static_cast<char*>(view.data) + view.byte_offset,
                dtype->id,
                {kind == kDLCUDA ? RAGTILE_DEVICE_CUDA : RAGTILE_DEVICE_CPU, view.device.device_id},
                view.ndim};
  std::copy_n(view.shape, view.ndim, result.shape);
  std::copy_n(view.strides, view.ndim, result.strides);
  return result;
}

TorchDtype to_torch_dtype(ragtile_dtype dtype) {
  const char* name = std::ranges::find(kDtypes, dtype, &Dtype::id)->torch_name;
  return nb::cast<TorchDtype>(nb::module_::import_("torch").attr(name));
}

ragtile_dtype to_dtype(const TorchDtype& dtype) {
  // PyTorch has one object for each dtype. The GIL guards the table.
  static std::array<nb::handle, kDtypes.size()> objects;
  for (size_t i = 0; i < kDtypes.size(); ++i) {
    if (!objects[i]) objects[i] = to_torch_dtype(kDtypes[i].id).release();
    if (dtype.is(objects[i])) return kDtypes[i].id;
  }
  fail(RAGTILE_INVALID_DTYPE, "no ragtile function takes ", text_of(dtype));
}

void* prepare_device(Device device) {
  void* stream = nullptr;
  if (device.type == RAGTILE_DEVICE_CPU) {
    // OpenMP keeps a count for each thread, and a new thread starts with the default.
    omp_set_num_threads(nb::cast<int>(torch().get_num_threads()));
  } else if (torch().exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace ragtile::binding
