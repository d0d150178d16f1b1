#include "ops/moe/layer.hpp"

#include <utility>

#include "core/overlap.hpp"
#include "ops/gemm_families.hpp"
#include "ops/limits.hpp"

namespace ragtile {
namespace {

View checked_bias(const ragtile_tensor& tensor, std::string_view name,
                  const QuantizedArgument& weights) {
  const Argument bias(tensor, name);
  if (bias.view().present()) {
    bias.require_float();
    bias.require_same_device(weights.data);
    bias.require_shape({2, {weights.view.data.matrices, weights.view.data.rows}},
                       "one value for each row of the weights");
  }
  return bias.view();
}

}  // namespace

Gating check_gating(const ragtile_gating& gating) {
  require(gating.clamp >= 0, "clamp is ", gating.clamp, "; it must not be negative");
  require(is_finite(gating.up_offset), "up_offset is ", gating.up_offset, "; it must be finite");
  const auto with = [&](bool exact_gelu, float linear, float cubic) {
    const float limit = gating.clamp > 0 ? gating.clamp : float_of(kFloatInfinity);
    return Gating{exact_gelu, linear, cubic, limit, gating.up_offset};
  };
  constexpr float kTwiceTanhSlope = 1.5957691F;  // 2 sqrt(2 / pi), as 1 + tanh(u) = 2 sigmoid(2 u)
  switch (gating.activation) {
    case RAGTILE_ACTIVATION_SILU: return with(false, 1, 0);
    case RAGTILE_ACTIVATION_GELU: return with(true, 0, 0);
    case RAGTILE_ACTIVATION_GELU_TANH:
      return with(false, kTwiceTanhSlope, kTwiceTanhSlope * 0.044715F);
    case RAGTILE_ACTIVATION_QUICK_GELU: return with(false, 1.702F, 0);
  }
  fail(RAGTILE_INVALID_VALUE, "activation is ", static_cast<int>(gating.activation),
       "; it must be a RAGTILE_ACTIVATION value");
}

Layer check_layer(const ragtile_tensor& hidden_tensor, const ragtile_quantized& gate_up_tensors,
                  const ragtile_quantized& down_tensors, const ragtile_tensor& ids_tensor,
                  const ragtile_moe_ex_options& all_options) {
  const ragtile_moe_options& options = all_options.base;
  const Argument hidden(hidden_tensor, "hidden");
  hidden.require_float();
  hidden.require_rank(2, 2, "[T, H]");

  const QuantizedArgument gate_up(gate_up_tensors, "gate_up");
  const QuantizedArgument down(down_tensors, "down");
  const ragtile_format hidden_format =
      row_format_for(gate_up.view.format, gate_up.name, all_options.activation_format);
  const ragtile_format gated_format =
      row_format_for(down.view.format, down.name, all_options.activation_format);
  gate_up.data.require_same_device(hidden);
  down.data.require_same_device(hidden);
  const int32_t experts = gate_up.view.data.matrices;
  const int32_t rows = gate_up.view.data.rows;
  const int32_t width = hidden.view().columns;
  require(gate_up.shape() == Shape{3, {experts, rows / 2 * 2, width}} && !gate_up.view.data.empty(),
          "gate_up has shape ", gate_up.shape(), "; it must be [E, 2 I, H = ", width,
          "], and not empty");
  const Shape down_shape{3, {experts, width, rows / 2}};
  require(down.shape() == down_shape, "down has shape ", down.shape(),
          "; it must be [E, H, I] = ", down_shape);

  const Argument ids(ids_tensor, "topk_ids");
  ids.require_dtype({RAGTILE_DTYPE_INT32, RAGTILE_DTYPE_INT64});
  ids.require_same_device(hidden);
  ids.require_shape({2, {hidden.view().rows, ids.view().columns}}, "one row for each token");
  check_layer_sizes(ids.shape(), experts, max(rows, width));
  const int32_t max_sms = checked_max_sms(options.max_sms);

  const Layer layer{
      .hidden = hidden.view(),
      .gate_up = {hidden_format, gate_up.view,
                  checked_bias(options.gate_up_bias, "gate_up_bias", gate_up)},
      .down = {gated_format, down.view, checked_bias(options.down_bias, "down_bias", down)},
      .ids = ids.view(),
      .gating = check_gating(options.gating),
      .interleaved = options.gating.interleaved,
      .max_sms = max_sms};
  gate_up.data.require_aligned_rows();
  down.data.require_aligned_rows();
  return layer;
}

void check_combination(const ragtile_tensor& hidden_tensor, const ragtile_tensor& weights_tensor,
                       const ragtile_tensor& out_tensor, Layer& layer) {
  const Argument hidden(hidden_tensor, "hidden");
  const Argument weights(weights_tensor, "topk_weights");
  weights.require_float();
  weights.require_same_device(hidden);
  weights.require_shape({2, {layer.ids.rows, layer.ids.columns}}, "the shape of topk_ids");
  // Only the final combine writes `out`, and these weights are the only input that it reads.
  const Argument out(out_tensor, "out");
  out.require_float();
  out.require_same_device(hidden);
  out.require_shape(hidden.shape(), "the shape of hidden");
  out.require_writable({&weights});
  layer.weights = weights.view();
  layer.out = out.view();
}

void check_workspace(const Layer& layer, void* workspace, size_t bytes, size_t needed) {
  require(bytes >= needed, "workspace_bytes is ", bytes, "; this call needs ", needed);
  require(workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % kRowAlignment == 0,
          "workspace is at ", workspace, "; it must start on a multiple of ", kRowAlignment,
          " bytes, and not be null");
  const auto require_apart = [&](const View& view, const char* name, const char* member = "") {
    require(!touches(view, workspace, needed), "workspace overlaps ", name, member,
            " in memory; it needs memory of its own");
  };
  require_apart(layer.hidden, "hidden");
  require_apart(layer.ids, "topk_ids");
  require_apart(layer.weights, "topk_weights");
  require_apart(layer.out, "out");
  for (const auto& [projection, name] :
       {std::pair{&layer.gate_up, "gate_up"}, {&layer.down, "down"}}) {
    require_apart(projection->weights.data, name, ".data");
    require_apart(projection->weights.scales, name, ".scales");
    require_apart(projection->weights.global_scale, name, ".global_scale");
    require_apart(projection->bias, name, "_bias");
  }
}

}  // namespace ragtile
