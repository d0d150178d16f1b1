// The limits on a problem's sizes. They need no tensor, so a caller can check before it allocates.
#pragma once

#include <cstdint>
#include <string_view>

#include "ops/arguments.hpp"

namespace ragtile {

// `owner` has `count` groups, and calls them `noun`.
void require_group_limit(std::string_view owner, int64_t count, std::string_view noun);

// The output of a GEMM whose rows lie in `groups` groups.
void check_gemm_sizes(const Shape& out, int64_t groups);

// The output [G, N, K] of a weight gradient.
void check_weight_gradient_sizes(const Shape& out);

// A matrix [M, C] that is to be transposed in `groups` groups.
void check_transposed_sizes(const Shape& x, int64_t groups);

// An expert layer. `widest` is the larger of H and 2 I.
void check_layer_sizes(const Shape& topk_ids, int64_t experts, int64_t widest);

}  // namespace ragtile
