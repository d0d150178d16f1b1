#pragma once

#include <functional>

#include "ops/moe/layer.hpp"

namespace ragtile::api {

// If an expert cache holds these weights, it brings the used experts to its pool and calls `run`
// with a layer that reads them there. Otherwise it returns false.
bool run_through_cache(const Layer& layer, const ragtile_quantized& gate_up,
                       const ragtile_quantized& down, void* stream,
                       const std::function<void(const Layer&)>& run);

}  // namespace ragtile::api
