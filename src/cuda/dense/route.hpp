#pragma once

#include "cuda/runtime/launch.hpp"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {

// One kernel for the whole router, for up to Router::kFewTokens.
void launch_few_tokens(const DeviceScope& scope, const Router& router);

}  // namespace ragtile::gpu
