// Reads PyTorch tensors through DLPack's exchange table: no PyTorch header, so one build serves
// every PyTorch version, and a tensor costs well under a microsecond.
#pragma once

#include <nanobind/nanobind.h>
#include <ragtile/ragtile.h>

namespace ragtile::binding {

// Call once, with `torch.Tensor`.
void load_exchange_table(nanobind::handle tensor_type);

// None gives an absent tensor. Errors call the tensor `name` followed by `member`.
ragtile_tensor to_tensor(nanobind::handle tensor, const char* name, const char* member = "");

void* current_stream(ragtile_device device);

}  // namespace ragtile::binding
