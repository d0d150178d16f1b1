// The backward pass. With A for the activations, P for the preactivations and w for a row's routing
// weight, it computes, for each expert's rows:
//
//   dA        = dy down                    without w
//   dP        = w dA activation'(P)        in one pass with A, w A, and dw = dA . A
//   d down    = dy^T (w A)
//   d gate_up = dP^T hidden
//   d hidden  = the sum of each token's rows of dP gate_up
//
// An adapter adds its share to dA or to d hidden. Its thin products of the forward pass are
// computed again, so that it saves nothing but `hidden`.
#include <utility>

#include "ops/moe/low_rank_products.hpp"

namespace ragtile {
namespace {

constexpr ragtile_format kByRow = RAGTILE_FORMAT_FP8_1X128;
constexpr ragtile_format kBySquare = RAGTILE_FORMAT_FP8_128X128;

class BackwardPlanner {
 public:
  BackwardPlanner(const BackwardPass& pass, void* memory, bool on_gpu)
      : pass_(pass),
        on_gpu_(on_gpu),
        groups_(pass.sorted.groups(pass.experts, pass.slots())),
        workspace_(memory),
        row_weights_(static_cast<float*>(take_rows(RAGTILE_DTYPE_FLOAT32, 1).data)) {
    const int32_t columns = pass.preactivations.columns;
    if (pass.down.weights.present())
      activations_.transposed = workspace_.take_transposed(kBySquare, groups_, pass.inner());
    if (pass.gate_up.weights.present())
      gradient_.transposed = workspace_.take_transposed(kByRow, groups_, columns);
    if (pass.hidden_gradient.present())
      gradient_.straight = workspace_.take_straight(pass.slots(), columns);
    if (pass.down_adapter.present()) thin_dy_ = low_rank_.take_thin(pass.down_adapter);
    if (pass.gate_up_adapter.present() &&
        (pass.hidden_gradient.present() || pass.gate_up.adapter.present()))
      thin_gradient_ = low_rank_.take_thin(pass.gate_up_adapter);
  }

  LayerPlan plan() && {
    ops_.emplace_back(WeightScatter{routing(pass_.weights), row_weights_});
    if (pass_.down.bias.present()) {
      ops_.emplace_back(BiasGradientProblem{pass_.dy, pass_.down.bias, groups_, pass_.sorted.tokens,
                                            row_weights_});
    }
    // Each step frees the rest of the workspace for the next.
    const size_t lasting = workspace_.used();
    const auto step = [&](bool wanted, void (BackwardPlanner::*plan_step)()) {
      if (wanted) (this->*plan_step)();
      workspace_.reuse_from(lasting);
    };
    step(thin_dy_.present(), &BackwardPlanner::plan_down_adapter);
    step(pass_.goes_past_down() || activations_.present(), &BackwardPlanner::plan_activations);
    step(pass_.down.weights.present(), &BackwardPlanner::plan_down);
    step(pass_.gate_up.weights.present(), &BackwardPlanner::plan_gate_up);
    step(pass_.hidden_gradient.present(), &BackwardPlanner::plan_hidden);
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  void plan_down_adapter() {
    const Adapter& adapter = pass_.down_adapter;
    const SourceRows dy = low_rank_.in_bfloat16(pass_.dy, pass_.sorted.tokens);
    low_rank_.shrink(dy, adapter.b.transposed(), thin_dy_);
    if (!pass_.down.adapter.present()) return;
    const View activations = take_rows(RAGTILE_DTYPE_BFLOAT16, pass_.inner());
    ops_.emplace_back(
        Gate{{Halves::of(pass_.preactivations, pass_.up_rows), pass_.gating}, activations});
    low_rank_.plan_gradients(adapter, pass_.down.adapter, {activations}, dy, thin_dy_,
                             row_weights_);
  }

  // `gradient` is dP.
  void plan_gate_up_adapter(const View& gradient) {
    const Adapter& adapter = pass_.gate_up_adapter;
    low_rank_.shrink({gradient}, adapter.b.transposed(), thin_gradient_);
    if (!pass_.gate_up.adapter.present()) return;
    const SourceRows hidden = low_rank_.in_bfloat16(pass_.hidden.data, pass_.sorted.tokens);
    low_rank_.plan_gradients(adapter, pass_.gate_up.adapter, hidden, {gradient}, thin_gradient_,
                             nullptr);
  }

  void plan_activations() {
    const int32_t columns = pass_.preactivations.columns;
    ActivationGradient op{.preactivations = Halves::of(pass_.preactivations, pass_.up_rows),
                          .dy = pass_.goes_past_down() ? plan_through_down() : View{},
                          .row_weights = row_weights_,
                          .gating = pass_.gating,
                          .patches = patches(pass_.inner()),
                          .activations = activations_};
    const bool quantizes = pass_.up_rows == UpRows::kNone ||
                           (pass_.up_rows == UpRows::kAfterGate && pass_.inner() % kBlockK == 0);
    const bool quantizes_after = !quantizes && gradient_.present();
    if (quantizes) op.gradient = gradient_;
    View plain;
    if (quantizes_after || pass_.gate_up.bias.present() || thin_gradient_.present()) {
      plain = take_rows(RAGTILE_DTYPE_BFLOAT16, columns);
      op.plain_gradient = Halves::of(plain, pass_.up_rows);
    }
    if (pass_.router_gradient.present()) {
      op.dot_products = workspace_.take_floats_by_patch(
          pass_.slots(), op.patches.across() + (pass_.down_bias.present() ? 1 : 0));
    }
    ops_.emplace_back(op);

    if (pass_.router_gradient.present()) plan_router(op.dot_products);
    if (quantizes_after) ops_.emplace_back(BothWaysProblem{plain, patches(columns), gradient_});
    if (pass_.gate_up.bias.present())
      ops_.emplace_back(BiasGradientProblem{plain, pass_.gate_up.bias, groups_});
    if (thin_gradient_.present()) plan_gate_up_adapter(plain);
  }

  void plan_router(const View& dot_products) {
    if (pass_.down_bias.present()) {
      ops_.emplace_back(BiasProducts{pass_.dy, pass_.down_bias, groups_, pass_.sorted.tokens,
                                     dot_products.at<float>(0, 0, dot_products.columns - 1)});
    }
    ops_.emplace_back(RouterGradient{dot_products, routing(), pass_.router_gradient});
  }

  // Returns dA.
  View plan_through_down() {
    const View& dy = pass_.dy;
    const View out = take_rows(RAGTILE_DTYPE_BFLOAT16, pass_.inner());
    const size_t after_out = workspace_.used();
    if (on_gpu_ && gathering_pays(dy, groups_, out.columns, false)) {
      const BlockFp8View tokens =
          plan_copy(dy, workspace_.take_rows(kByRow, dy.rows, dy.columns), ops_);
      ops_.emplace_back(
          GatheringGemm{product(tokens, pass_.down_transposed, out), pass_.sorted.tokens});
    } else {
      const BlockFp8View rows = workspace_.take_rows(kByRow, pass_.slots(), dy.columns);
      ops_.emplace_back(QuantizingScatter{dy, rows, routing()});
      ops_.emplace_back(product(rows, pass_.down_transposed, out));
    }
    if (thin_dy_.present()) low_rank_.expand(thin_dy_, pass_.down_adapter.a.transposed(), out);
    workspace_.reuse_from(after_out);
    return out;
  }

  void plan_down() {
    plan_weight_gradient(plan_transposed({pass_.dy}, kByRow), activations_.transposed, pass_.down);
  }

  void plan_gate_up() {
    plan_weight_gradient(gradient_.transposed, plan_transposed(pass_.hidden, kBySquare),
                         pass_.gate_up);
  }

  void plan_hidden() {
    const View& out = pass_.hidden_gradient;
    const View rows = take_rows(out.dtype, out.columns);
    ops_.emplace_back(product(gradient_.straight, pass_.gate_up_transposed, rows));
    if (thin_gradient_.present())
      low_rank_.expand(thin_gradient_, pass_.gate_up_adapter.a.transposed(), rows);
    ops_.emplace_back(Combine{out, rows, routing()});
  }

  // The transposed copy of every row's token.
  BlockFp8View plan_transposed(const BlockFp8View& tokens, ragtile_format format) {
    const int32_t width = tokens.data.columns;
    const BlockFp8View out = workspace_.take_transposed(format, groups_, width);
    if (tokens.scales.present()) {
      const QuantizedView rows{kByRow, width, tokens.data, tokens.scales};
      ops_.emplace_back(Requantize{rows, patches(width), out, pass_.sorted.tokens});
      return out;
    }
    // The room is taken even if it is not used, so that any layout needs the same.
    const BlockFp8View copy =
        workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, tokens.data.rows, width);
    const bool in_place =
        tokens.data.dtype == RAGTILE_DTYPE_BFLOAT16 && can_gather_from(tokens.data);
    const View rows = in_place ? tokens.data : plan_copy(tokens.data, copy, ops_).data;
    ops_.emplace_back(PlainTranspose{rows, patches(width), out, pass_.sorted.tokens});
    return out;
  }

  void plan_weight_gradient(const BlockFp8View& dy, const BlockFp8View& x,
                            const ProjectionGradients& gradients) {
    ops_.emplace_back(KGroupedGemm{{.a = dy.data,
                                    .a_scales = dy.scales,
                                    .b = x.data,
                                    .b_scales = x.scales,
                                    .out = gradients.weights,
                                    .groups = groups_,
                                    .accumulate = gradients.accumulate,
                                    .max_sms = pass_.max_sms}});
  }

  [[nodiscard]] MGroupedGemm product(const BlockFp8View& rows, const QuantizedView& weights,
                                     const View& out) const {
    return Projection{kByRow, weights}.product(rows, out, groups_, pass_.max_sms);
  }

  [[nodiscard]] Routing routing(const View& weights = {}) const {
    return {pass_.sorted.rows, pass_.weights.columns, weights};
  }

  [[nodiscard]] Patches patches(int32_t columns) const { return {1, columns, groups_, true}; }

  View take_rows(ragtile_dtype dtype, int32_t columns) {
    return workspace_.take(dtype, pass_.slots(), columns);
  }

  const BackwardPass& pass_;
  bool on_gpu_;
  Groups groups_;
  Workspace workspace_;
  float* row_weights_;
  Fp8Copies activations_;  // w A
  Fp8Copies gradient_;     // dP
  View thin_dy_;           // dy b, for the second adapter
  View thin_gradient_;     // dP b, for the first
  std::vector<LayerOp> ops_;
  LowRankProducts low_rank_{groups_, on_gpu_, workspace_, ops_};
};

}  // namespace

LayerPlan plan_layer(const BackwardPass& pass, void* workspace, bool on_gpu) {
  return BackwardPlanner(pass, workspace, on_gpu).plan();
}

}  // namespace ragtile
