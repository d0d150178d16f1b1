// Reads PyTorch tensors through DLPack's exchange table: no PyTorch header, so one build serves
// every PyTorch version, and a tensor costs well under a microsecond.
#pragma once

#include <nanobind/nanobind.h>
#include <ragtile/ragtile.hpp>

namespace ragtile::binding {

// Call once, with `torch.Tensor`.
void load_exchange_table(nanobind::handle tensor_type);

// None gives an absent tensor. Errors call the tensor `name` followed by `member`.
ragtile_tensor to_tensor(nanobind::handle tensor, const char* name, const char* member = "");

// `parts` is the tuple that _native.pyi calls Parts.
Quantized to_quantized(const nanobind::tuple& parts, const char* name);

void* current_stream(ragtile_device device);

inline Device device_of(const Tensor& tensor) { return tensor.device; }
inline Device device_of(const Quantized& quantized) { return quantized.data.device; }

// Calls the library on the current stream of its first argument's device, without the GIL.
template <class Function, class First, class... Rest>
void call(Function function, const First& first, const Rest&... rest) {
  void* stream = current_stream(device_of(first));
  const nanobind::gil_scoped_release released;
  function(first, rest..., stream);
}

}  // namespace ragtile::binding
