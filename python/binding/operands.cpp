#include "operands.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "api/internal.hpp"
#include "functions.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// An encoding is a ragtile_format plus these.
constexpr int kIntegerParts = 1 << 7;  // the parts are bits, as a module holds them
constexpr int kSwizzled = 1 << 8;
constexpr int kHighFirst = 1 << 9;
constexpr int kUnusedColumn = 1 << 10;  // added once for each element that pads a row of the data
constexpr int kFormatMask = kIntegerParts - 1;

int encoding(std::string_view format, bool swizzled, bool high_first) {
  return format_named(format) | (swizzled ? kSwizzled : 0) | (high_first ? kHighFirst : 0);
}

// Any other tensor stays as it is, and the library then refuses its dtype.
void view_integers_as(ragtile_dtype dtype, Tensor& part) {
  const bool is_word = part.dtype == RAGTILE_DTYPE_INT32 && size_of(dtype) == 4;
  if (is_word || (part.dtype == RAGTILE_DTYPE_UINT8 && size_of(dtype) == 1)) part.dtype = dtype;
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
  const auto& [data, scales, extra, bits] = operand;
  Quantized result{
      .format = static_cast<ragtile_format>(bits & kFormatMask),
      .data = to_tensor(data, name, scales ? ".data" : ""),
      .scales = to_tensor(scales, name, ".scales"),
      .scale_layout = (bits & kSwizzled) != 0 ? RAGTILE_SCALES_SWIZZLED : RAGTILE_SCALES_ROW_MAJOR,
      .nibble_order =
          (bits & kHighFirst) != 0 ? RAGTILE_NIBBLES_HIGH_FIRST : RAGTILE_NIBBLES_LOW_FIRST};
  if (extra && formats::info_of(result.format).has_zero_points) {
    result.zero_points = to_tensor(extra, name, ".zero_points");
  } else {
    result.global_scale = to_tensor(extra, name, ".global_scale");
  }
  if (bits < kUnusedColumn && (bits & kIntegerParts) == 0) return result;
  const formats::FormatInfo& format = formats::info_of(result.format);
  if ((bits & kIntegerParts) != 0) {
    view_integers_as(format.data_dtype, result.data);
    view_integers_as(format.scale_dtype, result.scales);
    view_integers_as(RAGTILE_DTYPE_FLOAT32, result.global_scale);
  }
  if (result.data.rank > 0) {
    int64_t& bytes = result.data.shape[result.data.rank - 1];
    result.columns = bytes * format.elements_per_byte - bits / kUnusedColumn;
    bytes = ceil_div(result.columns, int64_t{format.elements_per_byte});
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
  if (name == formats::Fp8PerToken::kName) return formats::Fp8PerToken::kId;
  for (const formats::FormatInfo& format : formats::kFormatTable) {
    if (name == format.name) return format.id;
  }
  fail(RAGTILE_INVALID_VALUE, "format is '", name, "'; no format has that name");
}

void define_operands(nb::module_& module) {
  module.def("encoding", encoding, "format"_a, "swizzled"_a, "high_first"_a);
  module.def(
      "are_plain", are_plain, "arguments"_a, "wants_gradients"_a,
      nb::sig("def are_plain(arguments: tuple[object, ...], wants_gradients: bool) -> bool"));
  module.attr("INTEGER_PARTS") = kIntegerParts;
  module.attr("UNUSED_COLUMN") = kUnusedColumn;
  module.def(
      "has_aligned_rows",
      [](const TorchTensor& data) { return internal::has_aligned_rows(to_tensor(data, "data")); },
      "data"_a);
}

}  // namespace ragtile::binding
