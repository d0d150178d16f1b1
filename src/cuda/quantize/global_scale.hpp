#pragma once

#include "cuda/runtime/context.hpp"
#include "ops/quantize.hpp"

namespace ragtile::gpu {

// Writes NVFP4's default global scale for each matrix of the input.
void find_global_scale(const DeviceScope& scope, const QuantizeProblem& problem);

}  // namespace ragtile::gpu
