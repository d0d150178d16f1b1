// The quantizers' problems, and the checks that make them from a caller's arguments.
#pragma once

#include "formats/quantized_view.hpp"

namespace ragtile {

struct QuantizeProblem {
  View x;  // may be smaller than `out`, and is then extended with zeros
  QuantizedView out;
  bool pow2_scales;
  bool find_global_scale;
};

struct DequantizeProblem {
  QuantizedView q;
  View out;
};

QuantizeProblem check_quantize(const ragtile_tensor& x, const ragtile_quantized& out,
                               const ragtile_quantize_options& options);

DequantizeProblem check_dequantize(const ragtile_quantized& q, const ragtile_tensor& out);

}  // namespace ragtile
