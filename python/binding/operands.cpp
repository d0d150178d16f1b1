#include "operands.hpp"

#include <nanobind/stl/string_view.h>

#include "api/internal.hpp"
#include "functions.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// An encoding is a ragtile_format with these flags. Python treats it as opaque.
constexpr int kSwizzled = 1 << 8;
constexpr int kHighFirst = 1 << 9;
constexpr int kOddColumns = 1 << 10;  // each row of FP4 codes ends in half a byte
constexpr int kFormatMask = kSwizzled - 1;

int encoding(std::string_view format, bool swizzled, bool high_first, bool odd_columns) {
  return format_named(format) | (swizzled ? kSwizzled : 0) | (high_first ? kHighFirst : 0) |
         (odd_columns ? kOddColumns : 0);
}

// Python keeps the scales of a channel or a tensor only once. C takes them with strides of 0.
void broadcast_scales(Quantized& q) {
  const int rank = q.data.rank;
  if (q.format != RAGTILE_FORMAT_FP8_1X128 || q.scales.rank != rank) return;
  for (int axis = max(rank - 2, 0); axis < rank; ++axis) {
    if (q.scales.shape[axis] != 1) continue;
    q.scales.shape[axis] = ceil_div(q.data.shape[axis], axis == rank - 1 ? kBlockK : 1);
    q.scales.strides[axis] = 0;
  }
}

}  // namespace

Quantized to_quantized_as_is(const Operand& operand, const char* name) {
  const auto& [data, scales, global_scale, bits] = operand;
  Quantized result{
      .format = static_cast<ragtile_format>(bits & kFormatMask),
      .data = to_tensor(data, name, ".data"),
      .scales = to_tensor(scales, name, ".scales"),
      .global_scale = to_tensor(global_scale, name, ".global_scale"),
      .scale_layout = (bits & kSwizzled) != 0 ? RAGTILE_SCALES_SWIZZLED : RAGTILE_SCALES_ROW_MAJOR,
      .nibble_order =
          (bits & kHighFirst) != 0 ? RAGTILE_NIBBLES_HIGH_FIRST : RAGTILE_NIBBLES_LOW_FIRST};
  if ((bits & kOddColumns) != 0 && result.data.rank > 0) {
    result.columns = 2 * result.data.shape[result.data.rank - 1] - 1;
  }
  return result;
}

Quantized to_quantized(const Operand& operand, const char* name) {
  Quantized result = to_quantized_as_is(operand, name);
  broadcast_scales(result);
  return result;
}

ragtile_format format_named(std::string_view name) {
  if (name == formats::BFloat16::kName) return formats::BFloat16::kId;
  for (const formats::FormatInfo& format : formats::kFormatTable) {
    if (name == format.name) return format.id;
  }
  fail(RAGTILE_INVALID_VALUE, "format is '", name, "'; no format has that name");
}

void define_operands(nb::module_& module) {
  module.def("encoding", encoding, "format"_a, "swizzled"_a, "high_first"_a, "odd_columns"_a);
  module.def(
      "has_aligned_rows",
      [](const TorchTensor& data) { return internal::has_aligned_rows(to_tensor(data, "data")); },
      "data"_a);
}

}  // namespace ragtile::binding
