// The GEMM problems that a backend is given, and the checks that make them from a caller's
// arguments.
#pragma once

#include "core/groups.hpp"
#include "formats/quantized_view.hpp"
#include "ops/gemm_pairs.hpp"

namespace ragtile {

// Block FP8 operands have one scale for each k block, which is this many elements along K.
constexpr int kBlockK = formats::Fp8_1x128::kBlockColumns;

// What every kind of GEMM has. No backend takes this type itself, so one kind of problem can never
// convert to another and reach the wrong kernel.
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
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t k_blocks() const { return a_scales.columns; }
};

// The forward product and the input gradient. `b` and `b_scales` are those of `weights`.
struct MGroupedGemm : GemmProblem {
  ragtile_format a_format;
  QuantizedView weights;

  [[nodiscard]] FormatPair formats() const { return {a_format, weights.format}; }
};

// Whether the weights are FP8 whose scales do not change both from row to row and along K. A GPU
// has a kernel of its own for those.
inline bool is_block_fp8(const QuantizedView& weights) {
  return weights.format == RAGTILE_FORMAT_FP8_128X128 || weights.channel_scales().present();
}

// `numbers` holds the ends or the counts, as `kind` says.
MGroupedGemm check_gemm(const ragtile_quantized& a, const ragtile_quantized& b, Groups::Kind kind,
                        const ragtile_tensor& numbers, const ragtile_tensor& out,
                        const ragtile_gemm_options& options);

// Names the first bad group. The numbers must be in host memory.
void check_groups(const Groups& groups);

}  // namespace ragtile
