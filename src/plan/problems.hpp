// What a backend is asked to do, and the checks that stand between it and the caller's arguments.
#pragma once

#include "plan/groups.hpp"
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

// Both operands have one scale for each slice of this many elements along K.
constexpr int kSliceDepth = formats::Fp8Rows::kBlockColumns;

struct GemmProblem {
  View a;  // [1, M, K]
  View a_scales;
  View b;  // [G, N, K]
  View b_scales;
  View bias;  // [1, G, N], or absent
  View out;   // [1, M, N], contiguous
  Groups groups;
  bool zero_tail;
  int32_t max_sms;

  [[nodiscard]] RAGTILE_SHARED int32_t slices() const { return a_scales.columns; }
};

QuantizeProblem check_quantize(const ragtile_tensor& x, const ragtile_quantized& out,
                               const ragtile_quantize_options& options);

DequantizeProblem check_dequantize(const ragtile_quantized& q, const ragtile_tensor& out);

// `numbers` holds the ends or the counts, as `kind` says.
GemmProblem check_gemm(const ragtile_quantized& a, const ragtile_quantized& b, Groups::Kind kind,
                       const ragtile_tensor& numbers, const ragtile_tensor& out,
                       const ragtile_gemm_options& options);

// Names the first bad group. The numbers must be in host memory.
void check_groups(const Groups& groups);

}  // namespace ragtile::plan
