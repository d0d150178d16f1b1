// Runs the library's checks of an expert layer on shapes and dtypes alone, so that Python can
// refuse a call before it quantizes the weights or sends tokens to other ranks.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "functions.hpp"
#include "layer_options.hpp"
#include "operands.hpp"
#include "ops/moe/layer.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

using Sizes = std::vector<int64_t>;
using Stack = std::pair<Sizes, std::string_view>;  // its shape and its format

// A tensor whose elements are all at one address, which nothing reads.
Tensor stand_in(const Sizes& sizes, ragtile_dtype dtype, const char* name) {
  alignas(kRowAlignment) static char address;
  require(sizes.size() <= RAGTILE_MAX_RANK, name, " has ", sizes.size(),
          " dimensions; it must have at most ", RAGTILE_MAX_RANK);
  Tensor tensor{&address, dtype, {RAGTILE_DEVICE_CPU}, static_cast<int32_t>(sizes.size())};
  std::ranges::copy(sizes, tensor.shape);
  return tensor;
}

Tensor stand_in(const OptionalTensor& tensor, const char* name) {
  if (!tensor) return {};
  return stand_in(nb::cast<Sizes>(tensor->attr("shape")),
                  to_dtype(nb::cast<TorchDtype>(tensor->attr("dtype"))), name);
}

Quantized stand_in(const Sizes& sizes, ragtile_format id, const char* name) {
  if (id == formats::Plain::kId) return {id, stand_in(sizes, RAGTILE_DTYPE_BFLOAT16, name)};
  const formats::FormatInfo& format = formats::info_of(id);
  Quantized q{id, stand_in(sizes, format.data_dtype, name),
              stand_in(sizes, format.scale_dtype, name)};
  if (format.has_global_scale) q.global_scale = stand_in({}, RAGTILE_DTYPE_FLOAT32, name);
  if (const int last = q.data.rank - 1; last > 0) {
    q.columns = sizes.back();
    q.data.shape[last] = ceil_div(q.columns, int64_t{format.elements_per_byte});
    q.scales.shape[last] = ceil_div(q.columns, int64_t{format.block_columns});
    q.scales.shape[last - 1] = ceil_div(sizes[last - 1], int64_t{format.block_rows});
  }
  return q;
}

struct Described {
  Described(const Stack& gate_up_stack, const Stack& down_stack, const LayerOptions& given)
      : gate_up(stand_in(gate_up_stack.first, format_named(gate_up_stack.second), "gate_up")),
        down(stand_in(down_stack.first, format_named(down_stack.second), "down")),
        options(to_moe_options(given, [](const OptionalTensor& tensor, const char* name) {
          return stand_in(tensor, name);
        })) {}

  // Codes in FP8 come with their scales.
  Tensor input(const TorchTensor& rows, const char* name) {
    const Tensor tensor = stand_in(rows, name);
    if (tensor.dtype == RAGTILE_DTYPE_FLOAT8_E4M3) {
      const Sizes sizes(tensor.shape, tensor.shape + tensor.rank);
      options.hidden_scales = stand_in(sizes, RAGTILE_FORMAT_FP8_1X128, name).scales;
    }
    return tensor;
  }

  Quantized gate_up;
  Quantized down;
  MoeOptions options;
};

void check_stacks(const Stack& gate_up, const Stack& down, const LayerOptions& options) {
  const Described layer(gate_up, down, options);
  const int64_t width = gate_up.first.empty() ? 0 : gate_up.first.back();
  const Tensor no_rows = stand_in({0, width}, RAGTILE_DTYPE_BFLOAT16, "hidden");
  check_experts({no_rows, "hidden"}, layer.gate_up, layer.down, layer.options);
}

void check_moe(const TorchTensor& hidden, const Stack& gate_up, const Stack& down,
               const LayerOptions& options, const TorchTensor& ids, const TorchTensor& weights,
               const OptionalTensor& expert_map) {
  Described layer(gate_up, down, options);
  layer.options.expert_map = stand_in(expert_map, "expert_map");
  const Tensor rows = layer.input(hidden, "hidden");
  const Layer checked =
      check_layer_shapes(rows, layer.gate_up, layer.down, stand_in(ids, "topk_ids"), layer.options);
  check_routing_weights({stand_in(weights, "topk_weights"), "topk_weights"}, {rows, "hidden"},
                        checked);
}

void check_masked_moe(const TorchTensor& hidden, const Stack& gate_up, const Stack& down,
                      const LayerOptions& options, const TorchTensor& counts) {
  Described layer(gate_up, down, options);
  const Tensor described = layer.input(hidden, "rows");
  const Argument rows(described, "rows");
  const Experts experts = check_masked_shapes(rows, layer.gate_up, layer.down, layer.options);
  check_counts({stand_in(counts, "counts"), "counts"}, rows, experts);
}

}  // namespace

void define_layer_checks(nb::module_& module) {
  module.def("check_experts", check_stacks, "gate_up"_a, "down"_a, "options"_a);
  module.def("check_moe", check_moe, "hidden"_a, "gate_up"_a, "down"_a, "options"_a, "topk_ids"_a,
             "topk_weights"_a, "expert_map"_a.none());
  module.def("check_masked_moe", check_masked_moe, "rows"_a, "gate_up"_a, "down"_a, "options"_a,
             "counts"_a);
}

}  // namespace ragtile::binding
