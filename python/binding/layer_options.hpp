// An expert layer's options, as they come from Python; see ragtile/_ops/moe.py.
#pragma once

#include <nanobind/stl/tuple.h>

#include "tensors.hpp"

namespace ragtile::binding {

using LayerOptions =
    std::tuple<OptionalTensor, OptionalTensor, int, float, float, bool, bool, int32_t, int>;

// All but the two biases.
inline MoeOptions settings_of(const LayerOptions& options) {
  const auto& [gate_up_bias, down_bias, activation, clamp, up_offset, interleaved, gated, max_sms,
               activation_format] = options;
  return {.gating = {static_cast<ragtile_activation>(activation), clamp, up_offset, interleaved},
          .max_sms = max_sms,
          .activation_format = static_cast<ragtile_format>(activation_format),
          .ungated = !gated};
}

}  // namespace ragtile::binding
