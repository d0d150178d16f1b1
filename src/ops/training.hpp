// The problems of a backward pass, and the checks that make them from a caller's arguments.
#pragma once

#include "ops/gemm.hpp"
#include "ops/transposed.hpp"

namespace ragtile {

// The weight gradient (wgrad), in block FP8. `a` is [1, N, P] and `b` is [1, K, P], both transposed
// copies of the groups; `out` is [G, N, K].
struct KGroupedGemm : GemmProblem {};

struct BiasGradientProblem {
  View dy;   // [1, M, N]
  View out;  // [1, G, N], FP32
  Groups groups;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
};

// One band of a matrix's rows by 128 of its columns.
struct Patch {
  int32_t matrix;
  Band band;
  int32_t column;
};

// Quantizes `x` and its transpose in one pass.
struct BothWaysProblem {
  View x;
  BlockFp8View straight;
  BlockFp8View transposed;
  Groups groups;  // of each matrix
  bool pow2_scales;

  [[nodiscard]] int32_t bands() const {
    if (groups.kind == Groups::Kind::kWhole) return ceil_div(x.rows, kBlockK);
    return static_cast<int32_t>(transposed_k_blocks(x.rows, groups.count));
  }
  [[nodiscard]] int32_t patches_across() const { return ceil_div(x.columns, kBlockK); }
  [[nodiscard]] bool has_work() const { return x.matrices > 0 && x.columns > 0 && bands() > 0; }

  [[nodiscard]] RAGTILE_HOST_DEVICE View input(const Patch& patch) const {
    return x.window(patch.matrix, patch.band.row, patch.column, patch.band.rows, kBlockK);
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View straight_output(const Patch& patch) const {
    return straight.window(patch.matrix, patch.band.row, patch.column, patch.band.rows, kBlockK,
                           patch.column / kBlockK);
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE BlockFp8View transposed_output(const Patch& patch) const {
    return transposed.window(patch.matrix, patch.column, patch.band.column, kBlockK,
                             patch.band.columns, patch.band.k_block);
  }
};

// Copies each matrix's offsets or scales. If a sample of the matrix has changed since it was
// quantized, they are poisoned instead: all their bits are set, which is a bad offset and a NaN.
struct StalenessCheck {
  static constexpr bool kGpuOnly = true;  // on the CPU the host compares, and raises

  View sample_now;
  View sample_then;
  View numbers;  // a row of 32-bit values for each matrix
  View out;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
};

// Either result may be null, and `offs` absent.
BothWaysProblem check_both_ways(const ragtile_tensor& x, const ragtile_tensor& offs,
                                const ragtile_quantized* out, const ragtile_quantized* transposed,
                                const ragtile_quantize_options& options);

KGroupedGemm check_weight_gradient(const ragtile_quantized& dy, const ragtile_quantized& x,
                                   const ragtile_tensor& offs, const ragtile_tensor& out,
                                   const ragtile_weight_gradient_options& options);

BiasGradientProblem check_bias_gradient(const ragtile_tensor& dy, const ragtile_tensor& offs,
                                        const ragtile_tensor& out);

}  // namespace ragtile
