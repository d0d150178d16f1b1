// The quantizers' problems, and the checks that make them from a caller's arguments.
#pragma once

#include "formats/quantized_view.hpp"
#include "ops/moe/row_ops.hpp"

namespace ragtile {

// Which of NVFP4's global scales are found and written.
enum class Find : uint8_t { kNone, kZeros, kAll };

struct QuantizeProblem {
  View x;  // may be smaller than `out`, and is then extended with zeros
  QuantizedView out;
  bool pow2_scales;
  Find find = Find::kNone;
  bool search = false;   // for each block's scale; the format is then Searchable
  View importance = {};  // for a search, FP32 [1, matrices, K]; a row stride of 0 shares one row

  // The matrices of `x` that a global scale serves: its own, or all if they share it.
  [[nodiscard]] RAGTILE_HOST_DEVICE View served_by(int32_t scale) const {
    return out.global_scale.column_stride == 0 ? x : x.window(scale, 0, 0, x.rows, x.columns);
  }
  [[nodiscard]] int32_t global_scales() const {
    return out.global_scale.column_stride == 0 ? min(x.matrices, 1) : x.matrices;
  }

  static QuantizeProblem for_gemm(const View& rows, const BlockFp8View& out) {
    return {rows, {RAGTILE_FORMAT_FP8_1X128, rows.columns, out.data, out.scales}};
  }
};

struct DequantizeProblem {
  QuantizedView q;
  View out;
};

QuantizeProblem check_quantize(const ragtile_tensor& x, const ragtile_quantized& out,
                               const ragtile_quantize_options& options);

// Whether it is FP8 of several k blocks, whose scales are all one.
bool is_per_token(const ragtile_quantized& out);

QuantizingConvert check_quantize_per_token(const ragtile_tensor& x, const ragtile_quantized& out,
                                           const ragtile_quantize_options& options);

// `importance` is absent, or FP32 in host memory.
void check_importance_values(const View& importance);

DequantizeProblem check_dequantize(const ragtile_quantized& q, const ragtile_tensor& out);

}  // namespace ragtile
