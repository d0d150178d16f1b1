// The one form in which a quantized tensor comes from Python; see ragtile/_ops/operand.py.
#pragma once

#include <nanobind/stl/tuple.h>

#include <string_view>
#include <tuple>

#include "tensors.hpp"

namespace ragtile::binding {

// The data, the scales, the global scale or the zero points, and the encoding.
using Operand = std::tuple<TorchTensor, OptionalTensor, OptionalTensor, int>;

Quantized to_quantized(const Operand& operand, const char* name);

// For a transposed copy, whose single column of scales does not mean that they are shared.
Quantized to_quantized_as_is(const Operand& operand, const char* name);

ragtile_format format_named(std::string_view name);

}  // namespace ragtile::binding
