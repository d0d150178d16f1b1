#include <utility>

#include "ops/moe/plan.hpp"
#include "ops/moe/workspace.hpp"

namespace ragtile {
namespace {

class BatchedPlanner {
 public:
  BatchedPlanner(const Layer& layer, void* memory)
      : layer_(layer),
        workspace_(memory),
        sort_{{layer.ids, layer.experts()},
              workspace_.take_integers(layer.experts()),
              workspace_.take_integers(layer.slots())} {}

  LayerPlan plan(bool on_gpu) && {
    const BlockFp8View gated = take_input_of(layer_.down);
    const size_t first_half = workspace_.used();
    const bool fuses = on_gpu && can_fuse_gating();
    const bool gathers = fuses && gathering_pays();
    // Taken either way, so that more tokens never need less workspace.
    int32_t* const row_tokens = fuses ? workspace_.take_integers(layer_.slots()) : nullptr;
    if (gathers) sort_.tokens = row_tokens;
    ops_.emplace_back(sort_);
    const BlockFp8View inputs = gathers ? plan_tokens(layer_, false, workspace_, ops_) : scatter();
    if (fuses) {
      multiply_and_gate(inputs, gated);
    } else {
      gate(multiply(inputs, layer_.gate_up), gated);
    }
    workspace_.reuse_from(first_half);
    const View outputs = multiply(gated, layer_.down);
    ops_.emplace_back(Combine{layer_.out, outputs, routing(layer_.weights)});
    return {std::move(ops_), workspace_.most_used()};
  }

 private:
  [[nodiscard]] Routing routing(const View& weights = {}) const {
    return {sort_.rows, layer_.ids.columns, weights};
  }

  BlockFp8View take_input_of(const Projection& projection) {
    return workspace_.take_rows(projection.row_format, layer_.slots(), projection.weights.columns);
  }

  [[nodiscard]] bool can_fuse_gating() const {
    if (layer_.gate_up.is_mixed_input()) return true;
    if (layer_.down.has_plain_rows()) return false;
    // A tile's gate rows must share one weight scale, and so must its up rows.
    return !layer_.interleaved &&
           layer_.down.weights.columns % formats::Fp8_128x128::kBlockRows == 0;
  }

  // A scatter costs once for each row. A gather costs again for each tile along N, but only if the
  // tensor cores set the pace, and less beside the slower ones of BF16.
  [[nodiscard]] bool gathering_pays() const {
    const View& hidden = layer_.hidden;
    if (hidden.columns % kRowAlignment != 0 ||
        int64_t{hidden.rows} * hidden.columns > kMostGatheredElements)
      return false;
    const auto [most_rows_each, most_columns] =
        layer_.gate_up.has_plain_rows() ? std::pair{32, 2560} : std::pair{64, 1024};
    return layer_.slots() <= most_rows_each * layer_.experts() ||
           layer_.gate_up.weights.data.rows <= most_columns;
  }

  BlockFp8View scatter() {
    const BlockFp8View rows = take_input_of(layer_.gate_up);
    if (rows.scales.present()) {
      ops_.emplace_back(QuantizingScatter{layer_.hidden, rows, routing()});
    } else {
      ops_.emplace_back(Scatter{layer_.hidden, rows.data, routing()});
    }
    return rows;
  }

  [[nodiscard]] MGroupedGemm product(const BlockFp8View& rows, const Projection& projection,
                                     const View& out) const {
    const GemmProblem gemm{
        .a = rows.data,
        .a_scales = rows.scales,
        .b = projection.weights.data,
        .b_scales = projection.weights.scales,
        .bias = projection.bias,
        .out = out,
        .groups = {Groups::Kind::kEnds, layer_.experts(), layer_.slots(), 0, sort_.ends},
        .max_sms = layer_.max_sms};
    return {gemm, projection.row_format, projection.weights};
  }

  View multiply(const BlockFp8View& rows, const Projection& projection) {
    const View out =
        workspace_.take(RAGTILE_DTYPE_BFLOAT16, layer_.slots(), projection.weights.data.rows);
    ops_.emplace_back(product(rows, projection, out));
    return out;
  }

  // The mixed-input kernel writes only BF16, so FP8 takes one more pass.
  void multiply_and_gate(const BlockFp8View& rows, const BlockFp8View& gated) {
    const bool quantizes_after = layer_.gate_up.is_mixed_input() && gated.scales.present();
    const BlockFp8View out =
        quantizes_after
            ? workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, gated.data.rows, gated.data.columns)
            : gated;
    ops_.emplace_back(GatedGemm{product(rows, layer_.gate_up, out.data),
                                sort_.tokens,
                                layer_.interleaving(),
                                {out.scales, layer_.gating}});
    if (quantizes_after) plan_copy(out.data, gated, ops_);
  }

  void gate(const View& both, const BlockFp8View& out) {
    const GatedValues gated{Halves::of(both, layer_.interleaved), layer_.gating};
    ops_.push_back(out.scales.present() ? LayerOp(QuantizingGate{gated, out})
                                        : Gate{gated, out.data});
  }

  const Layer& layer_;
  Workspace workspace_;
  Sort sort_;
  std::vector<LayerOp> ops_;
};

}  // namespace

LayerPlan plan_batched(const Layer& layer, void* workspace, bool on_gpu) {
  return BatchedPlanner(layer, workspace).plan(on_gpu);
}

}  // namespace ragtile
