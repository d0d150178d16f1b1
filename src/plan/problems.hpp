// What a backend is asked to do, and the checks that stand between it and the caller's arguments.
#pragma once

#include "plan/gating.hpp"
#include "plan/groups.hpp"
#include "plan/transposed.hpp"
#include "plan/views.hpp"

namespace ragtile::plan {

struct QuantizeProblem {
  View x;  // may be smaller than `out`; zeros stand for what it lacks
  QuantizedView out;
  bool pow2_scales;
  bool find_global_scale;
};

struct DequantizeProblem {
  QuantizedView q;
  View out;
};

struct GemmProblem {
  View a;  // [1, M, K]
  View a_scales;
  View b;  // [G, N, K]
  View b_scales;
  View bias;  // [1, G, N], or absent
  View out;   // [1, M, N], contiguous
  Groups groups;
  bool zero_tail;
  bool accumulate;  // add to `out`, which is FP32
  int32_t max_sms;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
  [[nodiscard]] RAGTILE_SHARED int32_t slices() const { return a_scales.columns; }
};

// `a` is [1, N, P] and `b` is [1, K, P], both transposed copies of the groups; `out` is [G, N, K].
struct WeightGradientProblem : GemmProblem {};

// `a` is BF16 and has no scales; `b` and `b_scales` are those of `quantized`.
struct DecodingGemmProblem : GemmProblem {
  QuantizedView quantized;
};

struct GatedOutput {
  View scales;
  Gating gating;
};

// `b` is [G, 2 I, K], gate rows first, with I a multiple of 128. `out` is [1, M, I] in block FP8.
struct GatedGemmProblem : GemmProblem {
  GatedOutput output;
};

struct BiasGradientProblem {
  View dy;   // [1, M, N]
  View out;  // [1, G, N], FP32
  Groups groups;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
};

// One band of a matrix by 128 of its columns.
struct Patch {
  int32_t matrix;
  Band band;
  int32_t column;
};

struct BothWaysProblem {
  View x;
  BlockFp8View straight;
  BlockFp8View transposed;
  Groups groups;  // of each matrix
  bool pow2_scales;

  [[nodiscard]] int32_t bands() const {
    if (groups.kind == Groups::Kind::kWhole) return ceil_div(x.rows, kSliceDepth);
    return static_cast<int32_t>(transposed_slices(x.rows, groups.count));
  }
  [[nodiscard]] int32_t patches_across() const { return ceil_div(x.columns, kSliceDepth); }
  [[nodiscard]] bool has_work() const { return x.matrices > 0 && x.columns > 0 && bands() > 0; }

  [[nodiscard]] RAGTILE_SHARED View input(const Patch& patch) const {
    return x.window(patch.matrix, patch.band.row, patch.column, patch.band.rows, kSliceDepth);
  }
  [[nodiscard]] RAGTILE_SHARED BlockFp8View straight_output(const Patch& patch) const {
    return straight.window(patch.matrix, patch.band.row, patch.column, patch.band.rows, kSliceDepth,
                           patch.column / kSliceDepth);
  }
  [[nodiscard]] RAGTILE_SHARED BlockFp8View transposed_output(const Patch& patch) const {
    return transposed.window(patch.matrix, patch.column, patch.band.column, kSliceDepth,
                             patch.band.columns, patch.band.slice);
  }
};

// Copies each matrix's numbers. Where a sample of the matrix has changed, it sets all their bits,
// which is a bad offset and a NaN.
struct Guard {
  View sample_now;
  View sample_then;
  View numbers;  // a row of 32-bit ones for each matrix
  View out;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
};

QuantizeProblem check_quantize(const ragtile_tensor& x, const ragtile_quantized& out,
                               const ragtile_quantize_options& options);

DequantizeProblem check_dequantize(const ragtile_quantized& q, const ragtile_tensor& out);

// `numbers` holds the ends or the counts, as `kind` says.
GemmProblem check_gemm(const ragtile_quantized& a, const ragtile_quantized& b, Groups::Kind kind,
                       const ragtile_tensor& numbers, const ragtile_tensor& out,
                       const ragtile_gemm_options& options);

DecodingGemmProblem check_decoding_gemm(const ragtile_quantized& a, const ragtile_quantized& b,
                                        Groups::Kind kind, const ragtile_tensor& numbers,
                                        const ragtile_tensor& out,
                                        const ragtile_gemm_options& options);

// Either result may be null, and `offs` absent.
BothWaysProblem check_both_ways(const ragtile_tensor& x, const ragtile_tensor& offs,
                                const ragtile_quantized* out, const ragtile_quantized* transposed,
                                const ragtile_quantize_options& options);

WeightGradientProblem check_weight_gradient(const ragtile_quantized& dy, const ragtile_quantized& x,
                                            const ragtile_tensor& offs, const ragtile_tensor& out,
                                            const ragtile_weight_gradient_options& options);

BiasGradientProblem check_bias_gradient(const ragtile_tensor& dy, const ragtile_tensor& offs,
                                        const ragtile_tensor& out);

// Names the first bad group. The numbers must be in host memory.
void check_groups(const Groups& groups);

}  // namespace ragtile::plan
