#include "ops/moe/experts.hpp"

#include "core/overlap.hpp"
#include "ops/gemm_pairs.hpp"
#include "ops/limits.hpp"

namespace ragtile {
namespace {

View checked_bias(const ragtile_tensor& tensor, std::string_view name,
                  const QuantizedArgument& weights, const char* axis) {
  const Argument bias(tensor, name);
  if (bias.view().present()) {
    bias.require_float();
    bias.require_same_device(weights.data);
    bias.require_axes({{"E", weights.view.data.matrices}, {axis, weights.view.data.rows}});
  }
  return bias.view();
}

bool has_block_scales(const BlockFp8View& input) {
  return input.scales.present() && !is_one_for_each_row(input.scales);
}

// Rows that come quantized by blocks stay so, where the weights can take them.
ragtile_format wanted_format(const BlockFp8View& input, ragtile_format weights,
                             const ragtile_moe_options& options) {
  const bool keeps_blocks = options.activation_format == RAGTILE_FORMAT_FP8_PER_TOKEN &&
                            has_block_scales(input) &&
                            multiplies({RAGTILE_FORMAT_FP8_PER_TOKEN, weights}) &&
                            multiplies({RAGTILE_FORMAT_FP8_1X128, weights});
  return keeps_blocks ? RAGTILE_FORMAT_FP8_1X128 : options.activation_format;
}

void require_takes(const Argument& hidden, const BlockFp8View& input,
                   const QuantizedArgument& weights, ragtile_format row_format) {
  if (!input.scales.present() || row_format == RAGTILE_FORMAT_FP8_1X128) return;
  const char* const format = formats::name_of(weights.view.format);
  if (row_format == RAGTILE_FORMAT_FP8_PER_TOKEN) {
    return require(!has_block_scales(input), hidden, " has a scale for each 128 columns, but ",
                   weights.name, " in ", format, " takes plain rows, or one scale for each row");
  }
  const ragtile_format own =
      has_block_scales(input) ? RAGTILE_FORMAT_FP8_1X128 : RAGTILE_FORMAT_FP8_PER_TOKEN;
  const std::string unless =
      std::string(" unless activation_format is '") + formats::name_of(own) + "'";
  fail(RAGTILE_INVALID_VALUE, hidden, " has format fp8_1x128, but ", weights.name, " in ", format,
       " takes plain rows", multiplies({own, weights.view.format}) ? unless : "");
}

}  // namespace

BlockFp8View check_hidden(const Argument& hidden, const ragtile_tensor& scales_tensor) {
  const Argument scales(scales_tensor, "hidden_scales");
  if (!scales.view().present()) {
    hidden.require_float();
    return {hidden.view()};
  }
  hidden.require_dtype({RAGTILE_DTYPE_FLOAT8_E4M3});
  scales.require_dtype({RAGTILE_DTYPE_FLOAT32});
  scales.require_same_device(hidden);
  const View& data = hidden.view();
  scales.require_shape(
      Shape::of(hidden.rank(), data.matrices, data.rows, ceil_div(data.columns, kBlockK)),
      "one scale for each 128 columns of hidden");
  return {data, scales.view()};
}

Gating check_gating(const ragtile_gating& gating) {
  require(gating.clamp >= 0, "clamp is ", gating.clamp, "; it must not be negative");
  require(is_finite(gating.up_offset), "up_offset is ", gating.up_offset, "; it must be finite");
  using Factor = Gating::Factor;
  const auto with = [&](Factor factor, float linear, float cubic) {
    const float limit = gating.clamp > 0 ? gating.clamp : float_of(kFloatInfinity);
    return Gating{factor, linear, cubic, limit, gating.up_offset};
  };
  constexpr float kTwiceTanhSlope = 1.5957691F;  // 2 sqrt(2 / pi), as 1 + tanh(u) = 2 sigmoid(2 u)
  switch (gating.activation) {
    case RAGTILE_ACTIVATION_SILU: return with(Factor::kSigmoid, 1, 0);
    case RAGTILE_ACTIVATION_GELU: return with(Factor::kNormal, 0, 0);
    case RAGTILE_ACTIVATION_GELU_TANH:
      return with(Factor::kSigmoid, kTwiceTanhSlope, kTwiceTanhSlope * 0.044715F);
    case RAGTILE_ACTIVATION_QUICK_GELU: return with(Factor::kSigmoid, 1.702F, 0);
    case RAGTILE_ACTIVATION_RELU2: return with(Factor::kRelu, 0, 0);
  }
  fail(RAGTILE_INVALID_VALUE, "activation is ", static_cast<int>(gating.activation),
       "; it must be a RAGTILE_ACTIVATION value");
}

UpRows check_up_rows(const ragtile_gating& gating, bool ungated) {
  if (!ungated) return gating.interleaved ? UpRows::kInterleaved : UpRows::kAfterGate;
  require(gating.clamp == 0 && gating.up_offset == 0 && !gating.interleaved,
          "the experts are not gated, so they take no clamp, up_offset or interleaved");
  return UpRows::kNone;
}

Experts check_experts(const Argument& hidden, const ragtile_quantized& gate_up_tensors,
                      const ragtile_quantized& down_tensors, const ragtile_moe_options& options) {
  const BlockFp8View input = check_hidden(hidden, options.hidden_scales);
  const auto gate_up = QuantizedArgument::weights(gate_up_tensors, "gate_up");
  const auto down = QuantizedArgument::weights(down_tensors, "down");
  const ragtile_format wanted = wanted_format(input, gate_up.view.format, options);
  const ragtile_format hidden_format = row_format_for(gate_up.view.format, gate_up.name, wanted);
  const ragtile_format gated_format =
      row_format_for(down.view.format, down.name,
                     multiplies({wanted, down.view.format}) ? wanted : options.activation_format);
  require_takes(hidden, input, gate_up, hidden_format);
  gate_up.data.require_same_device(hidden);
  down.data.require_same_device(hidden);

  const UpRows up_rows = check_up_rows(options.gating, options.ungated);
  const int32_t halves = up_rows == UpRows::kNone ? 1 : 2;
  const int32_t experts = gate_up.view.data.matrices;
  const int32_t inner = gate_up.view.data.rows / halves;
  const int32_t width = gate_up.view.columns;
  const char* const axis = halves == 2 ? "2I" : "I";
  require(gate_up.shape() == Shape{3, {experts, int64_t{halves} * inner, width}} &&
              !gate_up.view.data.empty(),
          "gate_up has shape ", gate_up.shape(), "; it must be [E, ", axis, ", H], and not empty");
  require_axes("down", down.shape(), {{"E", experts}, {"H", width}, {"I", inner}});
  if (hidden.rank() == 2) {
    hidden.require_axes({{"T"}, {"H", width}});
  } else {
    hidden.require_axes({{"E", experts}, {"capacity"}, {"H", width}});
  }
  const Adapter first_adapter =
      check_adapter(options.gate_up_adapter, "gate_up_adapter", hidden, gate_up.shape());
  require(!(first_adapter.present() && input.scales.present()), hidden,
          " is quantized, but gate_up_adapter takes plain rows");

  return {
      .hidden = input,
      .gate_up = {hidden_format, gate_up.view,
                  checked_bias(options.gate_up_bias, "gate_up_bias", gate_up, axis), first_adapter},
      .down = {gated_format, down.view, checked_bias(options.down_bias, "down_bias", down, "H"),
               check_adapter(options.down_adapter, "down_adapter", hidden, down.shape())},
      .gating = check_gating(options.gating),
      .up_rows = up_rows,
      .max_sms = checked_max_sms(options.max_sms)};
}

std::optional<Experts> check_shared(const Argument& hidden, const Experts& routed,
                                    const ragtile_moe_options& options) {
  if (options.shared_gate_up.format == 0 && options.shared_down.format == 0) {
    require(options.shared_weights.dtype == RAGTILE_DTYPE_NONE,
            "shared_weights is given, but there is no shared expert");
    return std::nullopt;
  }
  const auto projection = [&](const QuantizedArgument& weights) {
    weights.data.require_same_device(hidden);
    const ragtile_format format = weights.view.format;
    // The routed experts' option holds for it only where its format has that choice.
    const ragtile_format wanted = wanted_format(routed.hidden, format, options);
    return Projection{row_format_for(format, weights.name,
                                     multiplies({wanted, format}) ? wanted : ragtile_format{}),
                      weights.view};
  };
  const auto gate_up = QuantizedArgument::weights(options.shared_gate_up, "shared gate_up");
  const auto down = QuantizedArgument::weights(options.shared_down, "shared down");
  const int32_t halves = routed.up_rows == UpRows::kNone ? 1 : 2;
  const int32_t width = routed.gate_up.weights.columns;
  const int32_t inner = gate_up.view.data.rows / halves;
  require(gate_up.shape() == Shape{2, {int64_t{halves} * inner, width}} && inner > 0, gate_up.name,
          " has shape ", gate_up.shape(), "; it must be [", halves == 2 ? "2I" : "I",
          ", H = ", width, "], and not empty");
  require_axes(down.name, down.shape(), {{"H", width}, {"I", inner}});
  Experts shared = routed;
  shared.gate_up = projection(gate_up);
  shared.down = projection(down);
  require_takes(hidden, shared.hidden, gate_up, shared.gate_up.row_format);
  check_gemm_sizes({2, {hidden.view().rows, shared.widest()}}, 1);
  return shared;
}

void check_layouts(const Argument& hidden, const ragtile_quantized& gate_up,
                   const ragtile_quantized& down) {
  Argument(gate_up.data, "gate_up", ".data").require_aligned_rows();
  Argument(down.data, "down", ".data").require_aligned_rows();
  if (hidden.view().dtype == RAGTILE_DTYPE_FLOAT8_E4M3) hidden.require_aligned_rows();
}

WorkspaceCheck::WorkspaceCheck(void* workspace, size_t bytes, size_t needed)
    : workspace_(workspace), needed_(needed) {
  require(bytes >= needed, "workspace_bytes is ", bytes, "; this call needs ", needed);
  require(workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % kRowAlignment == 0,
          "workspace is at ", workspace, "; it must start on a multiple of ", kRowAlignment,
          " bytes, and not be null");
}

void WorkspaceCheck::require_apart_from(const View& view, const char* name,
                                        const char* member) const {
  require(!touches(view, workspace_, needed_), "workspace overlaps ", name, member,
          " in memory; it needs memory of its own");
}

void WorkspaceCheck::require_apart_from(std::initializer_list<const Argument*> arguments) const {
  for (const Argument* argument : arguments) {
    require(!touches(argument->view(), workspace_, needed_), "workspace overlaps ", *argument,
            " in memory; it needs memory of its own");
  }
}

}  // namespace ragtile
