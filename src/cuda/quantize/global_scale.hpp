#pragma once

#include "cuda/runtime/context.hpp"

namespace ragtile::gpu {

// Writes NVFP4's default global scale for each matrix of `x`.
void find_global_scale(const DeviceScope& scope, const View& x, const View& scales);

}  // namespace ragtile::gpu
