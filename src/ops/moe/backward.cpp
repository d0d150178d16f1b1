#include "ops/moe/backward.hpp"

#include <array>
#include <utility>

#include "core/overlap.hpp"
#include "ops/limits.hpp"

namespace ragtile {
namespace {

// An absent one passes.
View checked_floats(const Argument& tensor, const Argument& dy, const Shape& shape,
                    std::string_view axes) {
  if (!tensor.view().present()) return {};
  tensor.require_float();
  tensor.require_same_device(dy);
  tensor.require_shape(shape, axes);
  return tensor.view();
}

View checked_gradient(const Argument& gradient, const Argument& dy, const Shape& shape) {
  const View view = checked_floats(gradient, dy, shape, "the shape of its tensor");
  if (view.present()) gradient.require_writable({});
  return view;
}

ProjectionGradients checked_gradients(const Argument& weights, bool accumulate,
                                      const Argument& bias, const Argument& dy,
                                      const Shape& shape) {
  const ProjectionGradients gradients{
      checked_gradient(weights, dy, shape), accumulate,
      checked_gradient(bias, dy, {2, {shape.sizes[0], shape.sizes[1]}})};
  if (accumulate) weights.require_dtype({RAGTILE_DTYPE_FLOAT32});
  if (gradients.weights.present()) {
    weights.require_contiguous();
    check_weight_gradient_sizes(shape);
  }
  if (gradients.bias.present()) bias.require_dtype({RAGTILE_DTYPE_FLOAT32});
  return gradients;
}

Adapter checked_gradients(const ragtile_adapter& wanted, std::string_view name,
                          const Adapter& adapter, const Argument& dy) {
  const auto check = [&](const Argument& gradient, const View& factor) {
    require(factor.present() || !gradient.view().present(), gradient,
            " is given, but there is no such adapter");
    return checked_gradient(gradient, dy,
                            Shape::of(3, factor.matrices, factor.rows, factor.columns));
  };
  return {check({wanted.a, name, ".a"}, adapter.a), check({wanted.b, name, ".b"}, adapter.b)};
}

QuantizedView checked_transposed(const ragtile_quantized* tensors, std::string_view name,
                                 const Argument& dy, const Shape& shape) {
  require(tensors != nullptr, name, " is null, but a gradient that is asked for needs it");
  const QuantizedArgument weights(*tensors, name);
  require(weights.view.format == RAGTILE_FORMAT_FP8_128X128, name, " has format ",
          formats::name_of(weights.view.format), "; it must be fp8_128x128");
  weights.data.require_same_device(dy);
  weights.data.require_shape(shape, "the shape of the weights, transposed");
  weights.data.require_aligned_rows();
  return weights.view;
}

// All that the forward pass had.
BackwardPass checked_layer(const BackwardArguments& arguments, const Argument& dy) {
  const ragtile_moe_options& options = arguments.options;
  dy.require_float();
  dy.require_rank(2, 2, "[T, H]");
  const Argument weights(arguments.topk_weights, "topk_weights");
  weights.require_float();
  const Shape slot_shape{2, {dy.view().rows, weights.view().columns}};
  checked_floats(weights, dy, slot_shape, "one row for each token");
  const int64_t slots = int64_t{dy.view().rows} * weights.view().columns;

  const Argument routing(arguments.options.routing, "routing");
  check_routing(routing, dy);
  const int64_t experts = routing.view().columns - SortedSlots::packed_size(0, slots);
  require(experts > 0, "routing has shape ", routing.shape(),
          "; it must be [E + 2 T k], where T k = ", slots);
  const Argument preactivations(arguments.options.preactivations, "preactivations");
  const int32_t columns = preactivations.view().columns;
  check_layer_sizes(slot_shape, experts, max(columns, dy.view().columns));
  check_transposed_sizes({2, {slots, columns}}, experts);
  check_preactivations(preactivations, dy, static_cast<int32_t>(slots), columns);
  const UpRows up_rows = check_up_rows(options.gating, arguments.options.ungated);
  require(columns > 0 && dy.view().columns > 0 && (up_rows == UpRows::kNone || columns % 2 == 0),
          "preactivations has shape ", preactivations.shape(), " and dy ", dy.shape(),
          "; they must be [T k, 2 I] and [T, H], with I and H positive");

  return {.dy = dy.view(),
          .down_bias = checked_floats({options.down_bias, "down_bias"}, dy,
                                      {2, {experts, dy.view().columns}}, "[E, H]"),
          .weights = weights.view(),
          .sorted = SortedSlots::packed_in(routing.view(), static_cast<int32_t>(experts),
                                           static_cast<int32_t>(slots)),
          .experts = static_cast<int32_t>(experts),
          .preactivations = preactivations.view(),
          .gating = check_gating(options.gating),
          .up_rows = up_rows,
          .max_sms = checked_max_sms(options.max_sms)};
}

}  // namespace

BackwardPass check_backward(const BackwardArguments& arguments) {
  const Argument dy(arguments.dy, "dy");
  BackwardPass pass = checked_layer(arguments, dy);
  const int32_t width = pass.dy.columns;
  const int32_t columns = pass.preactivations.columns;

  const ragtile_moe_gradients& wanted = arguments.gradients;
  pass.hidden_gradient = checked_gradient({wanted.hidden, "gradients", ".hidden"}, dy, dy.shape());
  pass.router_gradient = checked_gradient({wanted.topk_weights, "gradients", ".topk_weights"}, dy,
                                          {2, {pass.weights.rows, pass.weights.columns}});
  pass.gate_up = checked_gradients(
      {wanted.gate_up, "gradients", ".gate_up"}, wanted.accumulate_gate_up,
      {wanted.gate_up_bias, "gradients", ".gate_up_bias"}, dy, {3, {pass.experts, columns, width}});
  pass.down = checked_gradients({wanted.down, "gradients", ".down"}, wanted.accumulate_down,
                                {wanted.down_bias, "gradients", ".down_bias"}, dy,
                                {3, {pass.experts, width, pass.inner()}});

  pass.gate_up_adapter = check_adapter(arguments.options.gate_up_adapter, "gate_up_adapter", dy,
                                       {3, {pass.experts, columns, width}});
  pass.down_adapter = check_adapter(arguments.options.down_adapter, "down_adapter", dy,
                                    {3, {pass.experts, width, pass.inner()}});
  pass.gate_up.adapter = checked_gradients(wanted.gate_up_adapter, "gradients.gate_up_adapter",
                                           pass.gate_up_adapter, dy);
  pass.down.adapter =
      checked_gradients(wanted.down_adapter, "gradients.down_adapter", pass.down_adapter, dy);

  if (pass.needs_hidden()) {
    const Argument hidden(arguments.hidden, "hidden");
    pass.hidden = check_hidden(hidden, arguments.options.hidden_scales);
    hidden.require_same_device(dy);
    hidden.require_shape(dy.shape(), "the shape of dy");
    if (pass.gate_up_adapter.present()) hidden.require_float();
  }
  if (pass.hidden_gradient.present()) {
    pass.gate_up_transposed = checked_transposed(arguments.gate_up_transposed, "gate_up_transposed",
                                                 dy, {3, {pass.experts, width, columns}});
  }
  if (pass.goes_past_down()) {
    pass.down_transposed = checked_transposed(arguments.down_transposed, "down_transposed", dy,
                                              {3, {pass.experts, pass.inner(), width}});
  }
  return pass;
}

void check_workspace(const BackwardPass& pass, const WorkspaceCheck& workspace) {
  constexpr size_t kGradients = 10;
  const std::array<std::pair<View, const char*>, kGradients + 15> tensors = {{
      {pass.hidden_gradient, "gradients.hidden"},
      {pass.router_gradient, "gradients.topk_weights"},
      {pass.gate_up.weights, "gradients.gate_up"},
      {pass.gate_up.bias, "gradients.gate_up_bias"},
      {pass.down.weights, "gradients.down"},
      {pass.down.bias, "gradients.down_bias"},
      {pass.gate_up.adapter.a, "gradients.gate_up_adapter.a"},
      {pass.gate_up.adapter.b, "gradients.gate_up_adapter.b"},
      {pass.down.adapter.a, "gradients.down_adapter.a"},
      {pass.down.adapter.b, "gradients.down_adapter.b"},
      {pass.gate_up_adapter.a, "gate_up_adapter.a"},
      {pass.gate_up_adapter.b, "gate_up_adapter.b"},
      {pass.down_adapter.a, "down_adapter.a"},
      {pass.down_adapter.b, "down_adapter.b"},
      {pass.dy, "dy"},
      {pass.hidden.data, "hidden"},
      {pass.hidden.scales, "hidden_scales"},
      {pass.gate_up_transposed.data, "gate_up_transposed.data"},
      {pass.gate_up_transposed.scales, "gate_up_transposed.scales"},
      {pass.down_transposed.data, "down_transposed.data"},
      {pass.down_transposed.scales, "down_transposed.scales"},
      {pass.down_bias, "down_bias"},
      {pass.weights, "topk_weights"},
      {pass.sorted.packed(pass.experts, pass.slots()), "routing"},
      {pass.preactivations, "preactivations"},
  }};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [view, name] = tensors[i];
    workspace.require_apart_from(view, name);
    for (size_t gradient = 0; gradient < min(i, kGradients); ++gradient) {
      require(!share_bytes(tensors[gradient].first, view), tensors[gradient].second, " overlaps ",
              name, " in memory");
    }
  }
}

}  // namespace ragtile
