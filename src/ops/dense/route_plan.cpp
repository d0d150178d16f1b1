#include <utility>

#include "ops/dense/plan.hpp"

namespace ragtile {
namespace {

void check_for_each_expert(const Argument& values, const Argument& weight) {
  if (!values.view().present()) return;
  values.require_float();
  values.require_same_device(weight);
  values.require_axes({{"E", weight.view().rows}});
}

Choice checked_settings(const ragtile_route_options& options, int32_t experts, int32_t top_k) {
  require(options.scoring == RAGTILE_SCORING_SOFTMAX || options.scoring == RAGTILE_SCORING_SIGMOID,
          "scoring is ", static_cast<int>(options.scoring), "; it must be a RAGTILE_SCORING value");
  const int32_t groups = options.groups == 0 ? 1 : options.groups;
  const int32_t top_groups = options.top_groups == 0 ? 1 : options.top_groups;
  require(groups > 0 && groups <= RAGTILE_MAX_ROUTER_GROUPS && experts % groups == 0, "groups is ",
          groups, "; it must divide the ", experts, " experts, and be from 1 to ",
          RAGTILE_MAX_ROUTER_GROUPS);
  require(top_groups > 0 && top_groups <= groups, "top_groups is ", top_groups,
          "; it must be from 1 to groups, which is ", groups);
  const int32_t open = experts / groups * top_groups;
  require(top_k > 0 && top_k <= open, "top_k is ", top_k, "; it must be from 1 to ", open,
          ", the experts that can be chosen");
  require(is_finite(options.scale), "scale is ", options.scale, "; it must be finite");
  return {.is_sigmoid = options.scoring == RAGTILE_SCORING_SIGMOID,
          .renormalizes = !options.keep_scores,
          .groups = groups,
          .top_groups = top_groups,
          .scale = options.scale == 0 ? 1 : options.scale};
}

// Where a norm's result goes.
struct Normalized {
  Normalized(const ragtile_quantized& given, const Argument& hidden, bool has_norm)
      : data(given.data, "normalized", ".data"), scales(given.scales, "normalized", ".scales") {
    require(data.view().present() == has_norm,
            "only one of norm and normalized is given; both must be, or neither");
    if (!has_norm) return;
    data.require_same_device(hidden);
    data.require_shape(hidden.shape(), "the shape of hidden");
    if (given.format == formats::BFloat16::kId) {
      data.require_dtype({RAGTILE_DTYPE_BFLOAT16});
      require(!scales.view().present(), scales, " is given, but plain rows have none");
      return;
    }
    require(given.format == RAGTILE_FORMAT_FP8_1X128, "normalized has format ",
            formats::name_of(given.format), "; it must be bfloat16 or fp8_1x128");
    const QuantizedArgument parts(given, "normalized");
  }

  Argument data;
  Argument scales;
};

bool is_readable(const View& operand) {
  constexpr int kVector = kRowAlignment / sizeof(formats::BFloat16);
  return operand.dtype == RAGTILE_DTYPE_BFLOAT16 && has_gemm_layout(operand) &&
         operand.columns % kVector == 0;
}

// The logits' operands. Those that are not readable BF16 are copied, and wider floats are split.
class Operands {
 public:
  Operands(const View& rows, const View& weight, Workspace& workspace)
      : rows(rows), weight(weight) {
    const bool wide_rows = rows.dtype != RAGTILE_DTYPE_BFLOAT16;
    const bool wide_weight = weight.dtype != RAGTILE_DTYPE_BFLOAT16;
    const int32_t parts = 1 + (wide_rows ? 1 : 0) + (wide_weight ? 1 : 0);
    const auto copy = [&](View& operand, int32_t low_part) {
      if (parts == 1 && is_readable(operand)) return;
      const View room = workspace.take(RAGTILE_DTYPE_BFLOAT16, operand.rows,
                                       parts * round_up(operand.columns, 8));
      copies.push_back({operand, room, parts, low_part});
      operand = room;
    };
    copy(this->rows, wide_rows ? 1 : parts);
    copy(this->weight, wide_weight ? parts - 1 : parts);
  }

  View rows;
  View weight;
  std::vector<SplitFloats> copies;
};

MGroupedGemm logits_by_gemm(const Operands& operands, const View& logits) {
  const Projection projection{formats::BFloat16::kId, QuantizedView::plain(operands.weight)};
  return projection.product({operands.rows}, logits, {.total_rows = logits.rows}, 0);
}

}  // namespace

DensePlan plan_route(const ragtile_tensor& hidden_tensor, const ragtile_tensor& weight_tensor,
                     const ragtile_tensor& weights_tensor, const ragtile_tensor& ids_tensor,
                     const ragtile_route_options& options, std::optional<GivenWorkspace> given) {
  const Argument hidden(hidden_tensor, "hidden");
  const Argument weight(weight_tensor, "weight");
  hidden.require_float();
  weight.require_float();
  weight.require_same_device(hidden);
  weight.require_rank(2, 2, "[E, H]");
  const auto [tokens, experts, width] =
      std::array{hidden.view().rows, weight.view().rows, weight.view().columns};
  hidden.require_axes({{"T"}, {"H", width}});
  constexpr int32_t kMostWidth = 1 << 24;
  require(experts > 0 && experts <= RAGTILE_MAX_ROUTER_EXPERTS && width > 0 && width <= kMostWidth,
          "weight has shape ", weight.shape(), "; it must have from 1 to ",
          RAGTILE_MAX_ROUTER_EXPERTS, " experts, and from 1 to ", kMostWidth, " columns");

  Workspace workspace(given ? given->memory : nullptr);
  const View logits = workspace.take(RAGTILE_DTYPE_FLOAT32, tokens, experts);
  const bool has_norm = options.norm.weight.dtype != RAGTILE_DTYPE_NONE;
  // The product reads a plain result of the norm where it lies.
  const bool is_quantized = has_norm && options.normalized.format != formats::BFloat16::kId;
  const View rows = is_quantized ? workspace.take_rows(RAGTILE_FORMAT_BFLOAT16, tokens, width).data
                    : has_norm   ? Argument(options.normalized.data, "normalized", ".data").view()
                                 : hidden.view();
  const Operands operands(rows, weight.view(), workspace);
  DensePlan plan{{}, workspace.most_used()};
  if (!given) return plan;

  const NormArgument norm(options.norm, hidden);
  const Normalized normalized(options.normalized, hidden, has_norm);
  const Argument bias(options.bias, "bias");
  const Argument choice_bias(options.choice_bias, "choice_bias");
  check_for_each_expert(bias, weight);
  check_for_each_expert(choice_bias, weight);
  const Argument weights(weights_tensor, "topk_weights");
  const Argument ids(ids_tensor, "topk_ids");
  ids.require_dtype({RAGTILE_DTYPE_INT32});
  ids.require_axes({{"T", tokens}, {"k"}});
  weights.require_dtype({RAGTILE_DTYPE_FLOAT32});
  weights.require_shape(ids.shape(), "the shape of topk_ids");
  ids.require_contiguous();
  weights.require_contiguous();
  Choice choice = checked_settings(options, experts, ids.view().columns);
  choice.logits = logits;
  choice.bias = bias.view();
  choice.choice_bias = choice_bias.view();
  choice.weights = weights.view();
  choice.ids = ids.view();

  const auto inputs = {&hidden, &weight, &bias, &choice_bias, &norm.weight, &norm.residual};
  const auto outputs = {&weights, &ids, &normalized.data, &normalized.scales, &norm.sum};
  for (const Argument* output : outputs) {
    if (!output->view().present()) continue;
    output->require_same_device(hidden);
    output->require_writable(inputs);
    for (const Argument* other : outputs) {
      if (other != output) output->require_apart_from({other});
    }
  }
  const WorkspaceCheck check(given->memory, given->bytes, plan.workspace_bytes);
  check.require_apart_from(inputs);
  check.require_apart_from(outputs);
  if (tokens == 0) return plan;

  Normalize normalize{};
  if (has_norm) normalize = {hidden.view(), norm.norm, rows};
  if (is_quantized) normalize.fp8 = {normalized.data.view(), normalized.scales.view()};
  const bool on_gpu = hidden_tensor.device.type == RAGTILE_DEVICE_CUDA;
  if (has_norm && !(on_gpu && operands.copies.empty()))
    plan.ops.emplace_back(std::exchange(normalize, {}));
  plan.ops.insert(plan.ops.end(), operands.copies.begin(), operands.copies.end());
  if (on_gpu) {
    plan.ops.emplace_back(Router{normalize, operands.rows, operands.weight, choice});
  } else {
    plan.ops.emplace_back(logits_by_gemm(operands, logits));
    plan.ops.emplace_back(HostChoice{choice});
  }
  return plan;
}

}  // namespace ragtile
