#include "ops/moe/layer.hpp"

#include <utility>

#include "core/overlap.hpp"
#include "ops/limits.hpp"

namespace ragtile {
namespace {

void require_shaped_as(const Argument& hidden, const Argument& out) {
  out.require_float();
  out.require_same_device(hidden);
  out.require_shape(hidden.shape(), "the shape of hidden");
}

View counts_of(const Groups& groups) {
  return {const_cast<int32_t*>(groups.numbers),
          RAGTILE_DTYPE_INT32,
          1,
          1,
          groups.count,
          0,
          0,
          groups.stride};
}

// Calls `visit(view, name)` or `visit(view, name, member)` for each tensor of the caller's.
template <class Visitor>
void for_each_operand(const Experts& experts, Visitor visit) {
  visit(experts.hidden.data, "hidden");
  visit(experts.hidden.scales, "hidden_scales");
  visit(experts.out, "out");
  for (const auto& [projection, name] :
       {std::pair{&experts.gate_up, "gate_up"}, {&experts.down, "down"}}) {
    visit(projection->weights.data, name, ".data");
    visit(projection->weights.scales, name, ".scales");
    visit(projection->weights.global_scale, name, ".global_scale");
    visit(projection->weights.zero_points, name, ".zero_points");
    visit(projection->bias, name, "_bias");
    visit(projection->adapter.a, name, "_adapter");
    visit(projection->adapter.b, name, "_adapter");
  }
}

// The same with the routed layer's own, but for what it saves.
template <class Visitor>
void for_each_argument(const Layer& layer, Visitor visit) {
  for_each_operand(layer, visit);
  if (layer.shared) {
    for_each_operand(*layer.shared,
                     [&](const View& view, const auto&...) { visit(view, "shared"); });
  }
  visit(layer.shared_weights, "shared_weights");
  visit(layer.ids.view, "topk_ids");
  visit(layer.ids.map, "expert_map");
  visit(layer.weights, "topk_weights");
}

void check_saved(const Argument& hidden, const ragtile_moe_options& options, Layer& layer) {
  const Argument routing(options.routing, "routing");
  const Argument preactivations(options.preactivations, "preactivations");
  if (!routing.view().present()) {
    require(!preactivations.view().present() && !options.is_sorted,
            "preactivations or is_sorted is given, but routing is not");
    return;
  }
  require(!layer.shared, "routing is given, but a layer with a shared expert has no backward pass");
  check_routing(routing, hidden);
  routing.require_shape({1, {SortedSlots::packed_size(layer.experts(), layer.slots())}},
                        "[E + 2 T k]");
  layer.sorted = SortedSlots::packed_in(routing.view(), layer.experts(), layer.slots());
  layer.is_sorted = options.is_sorted;
  if (!preactivations.view().present()) return;
  check_preactivations(preactivations, hidden, layer.slots(), layer.gate_up.weights.data.rows);
  preactivations.require_apart_from({&routing});
  layer.preactivations = preactivations.view();
}

// What is saved is written first and read last, so it may share memory with nothing.
void require_saved_apart(const Layer& layer) {
  const auto require_apart = [&](const View& view, const char* name, const char* member = "") {
    require(!share_bytes(layer.routing(), view), "routing overlaps ", name, member, " in memory");
    require(!share_bytes(layer.preactivations, view), "preactivations overlaps ", name, member,
            " in memory");
  };
  for_each_argument(layer, require_apart);
}

}  // namespace

void check_routing(const Argument& routing, const Argument& neighbour) {
  routing.require_dtype({RAGTILE_DTYPE_INT32});
  routing.require_same_device(neighbour);
  routing.require_rank(1, 1, "[E + 2 T k]");
  routing.require_contiguous();
}

void check_preactivations(const Argument& preactivations, const Argument& neighbour, int32_t slots,
                          int32_t columns) {
  preactivations.require_dtype({RAGTILE_DTYPE_BFLOAT16});
  preactivations.require_same_device(neighbour);
  preactivations.require_shape({2, {slots, columns}}, "the first GEMM's result for each slot");
  preactivations.require_contiguous();
  const void* const data = preactivations.view().data;
  require(reinterpret_cast<uintptr_t>(data) % kRowAlignment == 0, "preactivations is at ", data,
          "; it must start on a multiple of ", kRowAlignment, " bytes");
}

Layer check_layer_shapes(const ragtile_tensor& hidden_tensor, const ragtile_quantized& gate_up,
                         const ragtile_quantized& down, const ragtile_tensor& ids_tensor,
                         const ragtile_moe_options& options) {
  const Argument hidden(hidden_tensor, "hidden");
  hidden.require_rank(2, 2, "[T, H]");
  require(!options.keep_tail, "keep_tail is set, but only the masked layer has that option");
  const Experts experts = check_experts(hidden, gate_up, down, options);

  const Argument ids(ids_tensor, "topk_ids");
  ids.require_dtype({RAGTILE_DTYPE_INT32, RAGTILE_DTYPE_INT64});
  ids.require_same_device(hidden);
  ids.require_axes({{"T", hidden.view().rows}, {"k"}});
  check_layer_sizes(ids.shape(), experts.experts(), experts.widest());

  const Argument map(options.expert_map, "expert_map");
  if (map.view().present()) {
    map.require_dtype({RAGTILE_DTYPE_INT32});
    map.require_same_device(hidden);
    map.require_rank(1, 1, "[global experts]");
  }
  Layer layer{experts, {ids.view(), experts.experts(), map.view()}};
  layer.shared = check_shared(hidden, experts, options);
  const Argument shared_weights(options.shared_weights, "shared_weights");
  if (shared_weights.view().present()) {
    shared_weights.require_float();
    shared_weights.require_same_device(hidden);
    shared_weights.require_axes({{"T", layer.tokens()}});
  }
  layer.shared_weights = shared_weights.view();
  return layer;
}

Layer check_layer(const ragtile_tensor& hidden_tensor, const ragtile_quantized& gate_up,
                  const ragtile_quantized& down, const ragtile_tensor& ids,
                  const ragtile_moe_options& options) {
  Layer layer = check_layer_shapes(hidden_tensor, gate_up, down, ids, options);
  const Argument hidden(hidden_tensor, "hidden");
  check_layouts(hidden, gate_up, down);
  if (layer.shared) check_layouts(hidden, options.shared_gate_up, options.shared_down);
  if (layer.hidden.scales.present() && !hidden.view().empty() && !can_gather_from(hidden.view())) {
    fail(RAGTILE_INVALID_LAYOUT, "hidden has ", hidden.view().rows, " rows, ",
         hidden.view().row_stride, " elements apart; quantized rows may span at most ",
         kMostGatheredElements);
  }
  check_saved(hidden, options, layer);
  return layer;
}

void check_routing_weights(const Argument& weights, const Argument& hidden, const Layer& layer) {
  weights.require_float();
  weights.require_same_device(hidden);
  weights.require_axes({{"T", layer.tokens()}, {"k", layer.top_k()}});
}

void check_combination(const ragtile_tensor& hidden_tensor, const ragtile_tensor& weights_tensor,
                       const ragtile_tensor& out_tensor, Layer& layer) {
  const Argument hidden(hidden_tensor, "hidden");
  const Argument weights(weights_tensor, "topk_weights");
  check_routing_weights(weights, hidden, layer);
  // Only the final combine writes `out`, and the weights are the only inputs that it reads.
  const Argument out(out_tensor, "out");
  require_shaped_as(hidden, out);
  out.require_writable({&weights});
  require(!extents_overlap(out.view(), layer.shared_weights),
          "out overlaps shared_weights in memory");
  layer.weights = weights.view();
  layer.out = out.view();
  if (layer.has_own_routing()) require_saved_apart(layer);
}

Experts check_masked_shapes(const Argument& hidden, const ragtile_quantized& gate_up,
                            const ragtile_quantized& down, const ragtile_moe_options& options) {
  hidden.require_rank(3, 3, "[E, capacity, H]");
  require(options.expert_map.dtype == RAGTILE_DTYPE_NONE,
          "expert_map is given, but the masked layer has no ids");
  require(options.routing.dtype == RAGTILE_DTYPE_NONE &&
              options.preactivations.dtype == RAGTILE_DTYPE_NONE,
          "routing or preactivations is given, but the masked layer has no backward pass");
  const Experts experts = check_experts(hidden, gate_up, down, options);
  require(!check_shared(hidden, experts, options), "the masked layer has no shared expert");
  require(!experts.has_adapters(), "the masked layer takes no adapters");
  const int32_t count = experts.experts();
  const int32_t capacity = hidden.view().rows;
  require_group_limit("gate_up", count, "experts");
  require(int64_t{count} * capacity <= RAGTILE_MAX_ROWS, hidden, " has shape ", hidden.shape(),
          "; the limit is ", RAGTILE_MAX_ROWS, " rows");
  check_gemm_sizes({3, {count, capacity, experts.widest()}}, count);
  return experts;
}

MaskedLayer check_masked_layer(const ragtile_tensor& hidden_tensor,
                               const ragtile_quantized& gate_up, const ragtile_quantized& down,
                               const ragtile_moe_options& options) {
  const Argument hidden(hidden_tensor, "hidden");
  Experts experts = check_masked_shapes(hidden, gate_up, down, options);
  const int32_t count = experts.experts();
  const int32_t capacity = hidden.view().rows;
  check_layouts(hidden, gate_up, down);
  experts.hidden = {hidden.as_one_matrix(),
                    Argument(options.hidden_scales, "hidden_scales").as_one_matrix()};
  return {experts, {Groups::Kind::kCounts, count, count * capacity, capacity}, !options.keep_tail};
}

void check_counts(const Argument& counts, const Argument& hidden, const Experts& experts) {
  counts.require_dtype({RAGTILE_DTYPE_INT32});
  counts.require_same_device(hidden);
  counts.require_axes({{"E", experts.experts()}});
}

void check_counts_and_out(const ragtile_tensor& hidden_tensor, const ragtile_tensor& counts_tensor,
                          const ragtile_tensor& out_tensor, MaskedLayer& layer) {
  const Argument hidden(hidden_tensor, "hidden");
  const Argument counts(counts_tensor, "counts");
  check_counts(counts, hidden, layer);
  // Only the second GEMM writes `out`, and that does not read `hidden`.
  const Argument out(out_tensor, "out");
  require_shaped_as(hidden, out);
  out.require_contiguous();
  out.require_writable({&counts});
  layer.groups.numbers = static_cast<const int32_t*>(counts.view().data);
  layer.groups.stride = counts.view().column_stride;
  layer.out = out.as_one_matrix();
}

void check_workspace(const Layer& layer, const WorkspaceCheck& workspace) {
  for_each_argument(layer, [&](const auto&... named) { workspace.require_apart_from(named...); });
  workspace.require_apart_from(layer.routing(), "routing");
  workspace.require_apart_from(layer.preactivations, "preactivations");
}

void check_workspace(const MaskedLayer& layer, const WorkspaceCheck& workspace) {
  for_each_operand(layer, [&](const auto&... named) { workspace.require_apart_from(named...); });
  workspace.require_apart_from(counts_of(layer.groups), "counts");
}

}  // namespace ragtile
