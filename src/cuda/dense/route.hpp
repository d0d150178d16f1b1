#pragma once

#include "cuda/runtime/launch.hpp"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {

// Runs the whole router, with its norm, or returns false if it has too many tokens for that.
bool try_one_kernel(const DeviceScope& scope, const Router& router);

}  // namespace ragtile::gpu
