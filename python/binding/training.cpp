// The steps of a grouped linear's backward pass.
#include <optional>

#include "functions.hpp"
#include "tensors.hpp"

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

// `side` is None, or the tuple that _native.pyi calls BlockFp8.
std::optional<Quantized> to_block_fp8(nb::handle side, const char* name) {
  if (side.is_none()) return std::nullopt;
  return Quantized{static_cast<ragtile_format>(nb::cast<int>(side[0])),
                   to_tensor(side[1], name, ".data"), to_tensor(side[2], name, ".scales")};
}

void quantize_both_ways_into(nb::handle x, nb::handle offs, nb::handle out, nb::handle transposed) {
  const Tensor ends = to_tensor(offs, "offs");
  const auto straight = to_block_fp8(out, "out");
  const auto turned = to_block_fp8(transposed, "transposed");
  call(quantize_both_ways, to_tensor(x, "x"), &ends, straight ? &*straight : nullptr,
       turned ? &*turned : nullptr, QuantizeOptions{});
}

void weight_gradient_into(bool accumulate, nb::handle out, nb::handle dy_data, nb::handle dy_scales,
                          nb::handle x_data, nb::handle x_scales, nb::handle offs,
                          int32_t max_sms) {
  const Quantized dy{RAGTILE_FORMAT_FP8_1X128, to_tensor(dy_data, "dy.data"),
                     to_tensor(dy_scales, "dy.scales")};
  const Quantized x{RAGTILE_FORMAT_FP8_128X128, to_tensor(x_data, "x.data"),
                    to_tensor(x_scales, "x.scales")};
  call(weight_gradient, dy, x, to_tensor(offs, "offs"), to_tensor(out, "out"),
       WeightGradientOptions{.accumulate = accumulate, .max_sms = max_sms});
}

void bias_gradient_into(nb::handle out, nb::handle dy, nb::handle offs) {
  call(bias_gradient, to_tensor(dy, "dy"), to_tensor(offs, "offs"), to_tensor(out, "out"));
}

}  // namespace

void define_training(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.def("quantize_both_ways", quantize_both_ways_into, nb::arg(), optional, optional,
             optional);
  module.def("weight_gradient", weight_gradient_into);
  module.def("bias_gradient", bias_gradient_into);
}

}  // namespace ragtile::binding
