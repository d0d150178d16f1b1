// An expert layer's options, as they come from Python; see ragtile/_ops/moe.py.
#pragma once

#include <nanobind/stl/tuple.h>

#include "tensors.hpp"

namespace ragtile::binding {

// The factors a and b of gate_up's adapter, and then those of down's.
using Factors = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

using LayerOptions = std::tuple<OptionalTensor, OptionalTensor, int, float, float, bool, bool,
                                int32_t, int, Factors>;

// `convert(tensor, name)` makes each tensor.
void set_adapters(auto& target, const Factors& factors, auto convert) {
  const auto& [gate_up_a, gate_up_b, down_a, down_b] = factors;
  target.gate_up_adapter = {convert(gate_up_a, "gate_up_adapter"),
                            convert(gate_up_b, "gate_up_adapter")};
  target.down_adapter = {convert(down_a, "down_adapter"), convert(down_b, "down_adapter")};
}

MoeOptions to_moe_options(const LayerOptions& options, auto convert) {
  const auto& [gate_up_bias, down_bias, activation, clamp, up_offset, interleaved, gated, max_sms,
               activation_format, factors] = options;
  MoeOptions result{
      .gating = {static_cast<ragtile_activation>(activation), clamp, up_offset, interleaved},
      .gate_up_bias = convert(gate_up_bias, "gate_up_bias"),
      .down_bias = convert(down_bias, "down_bias"),
      .max_sms = max_sms,
      .activation_format = static_cast<ragtile_format>(activation_format),
      .ungated = !gated};
  set_adapters(result, factors, convert);
  return result;
}

}  // namespace ragtile::binding
