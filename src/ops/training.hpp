// The problems of a backward pass, and the checks that make them from a caller's arguments.
#pragma once

#include "ops/both_ways.hpp"
#include "ops/gemm.hpp"
#include "ops/refresh.hpp"

namespace ragtile {

// The weight gradient (wgrad), in block FP8. `a` is [1, N, P] and `b` is [1, K, P], both transposed
// copies of the groups; `out` is [G, N, K].
struct KGroupedGemm : GemmProblem {};

struct BiasGradientProblem {
  View dy;   // [1, M, N]
  View out;  // [1, G, N], FP32
  Groups groups;
  // If given, each of the M rows is this row of `dy`, times this weight.
  const int32_t* row_tokens = nullptr;
  const float* row_weights = nullptr;

  [[nodiscard]] bool has_work() const { return !out.empty(); }

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t source_of(int32_t row) const {
    return row_tokens != nullptr ? row_tokens[row] : row;
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE float weight_of(int32_t row) const {
    return row_weights != nullptr ? row_weights[row] : 1;
  }
};

// Either result may be null, and `offs` absent.
BothWaysProblem check_both_ways(const ragtile_tensor& x, const ragtile_tensor& offs,
                                const ragtile_quantized* out, const ragtile_quantized* transposed,
                                const ragtile_quantize_options& options);

// `transposed` is fp8_128x128.
Requantize check_requantize(const ragtile_quantized& weights, const ragtile_quantized& transposed);

KGroupedGemm check_weight_gradient(const ragtile_quantized& dy, const ragtile_quantized& x,
                                   const ragtile_tensor& offs, const ragtile_tensor& out,
                                   const ragtile_weight_gradient_options& options);

BiasGradientProblem check_bias_gradient(const ragtile_tensor& dy, const ragtile_tensor& offs,
                                        const ragtile_tensor& out);

}  // namespace ragtile
