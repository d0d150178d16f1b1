// Reads PyTorch tensors through DLPack's exchange API. It needs no PyTorch header, so one build
// serves every PyTorch version, and a tensor costs well under a microsecond.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <ragtile/ragtile.hpp>

#include <optional>

namespace ragtile::binding {

bool is_torch_tensor(PyObject* object);
bool is_torch_dtype(PyObject* object);

// As parameters, these check the argument's type and give its name to the generated stub.
// NOLINTBEGIN(readability-redundant-member-init): it is in nanobind's macro
class TorchTensor : public nanobind::object {
  NB_OBJECT_DEFAULT(TorchTensor, object, "torch.Tensor", is_torch_tensor)
};

class TorchDtype : public nanobind::object {
  NB_OBJECT_DEFAULT(TorchDtype, object, "torch.dtype", is_torch_dtype)
};
// NOLINTEND(readability-redundant-member-init)

using OptionalTensor = std::optional<TorchTensor>;

// Memory comes from PyTorch's allocator, because that knows about streams and graphs.
using Buffers = std::pair<TorchTensor, TorchTensor>;  // the result and the workspace
using AllocateBuffers = nanobind::typed<nanobind::callable, Buffers(size_t)>;
using AllocateWorkspace = nanobind::typed<nanobind::callable, TorchTensor(size_t)>;

// Whether these nested tuples hold only scalars, and tensors that C++ can read as they are.
bool are_plain(const nanobind::tuple& arguments, bool wants_gradients);

// Errors call the tensor `name` followed by `member`.
Tensor to_tensor(const TorchTensor& tensor, const char* name, const char* member = "");

inline Tensor to_tensor(const OptionalTensor& tensor, const char* name, const char* member = "") {
  return tensor ? to_tensor(*tensor, name, member) : Tensor{};
}

TorchDtype to_torch_dtype(ragtile_dtype dtype);
ragtile_dtype to_dtype(const TorchDtype& dtype);

// Returns PyTorch's current stream for a GPU. For the CPU it applies PyTorch's thread count.
void* prepare_device(Device device);

inline Device device_of(const Tensor& tensor) { return tensor.device; }
inline Device device_of(const Quantized& quantized) { return quantized.data.device; }

// Calls the library on its first argument's device, without the GIL.
template <class Function, class First, class... Rest>
void call(Function function, const First& first, const Rest&... rest) {
  void* stream = prepare_device(device_of(first));
  const nanobind::gil_scoped_release released;
  function(first, rest..., stream);
}

}  // namespace ragtile::binding
