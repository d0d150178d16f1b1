#include "plan/layer.hpp"

#include <utility>

namespace ragtile::plan {
namespace {

// Deals out matrices from the caller's memory.
class Workspace {
 public:
  explicit Workspace(void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  View take(ragtile_dtype dtype, int32_t rows, int32_t columns, int64_t pitch = 0) {
    pitch = greater(pitch, int64_t{columns});
    // NOLINTNEXTLINE(performance-no-int-to-ptr): sizing starts from null, which allows no offset
    void* const data = reinterpret_cast<void*>(start_ + used_);
    used_ += round_up(rows * pitch * size_of(dtype), kSpacing);
    most_used_ = greater(most_used_, used_);
    return {data, dtype, 1, rows, columns, 0, pitch, 1};
  }

  // Rows as a GEMM with these weights takes them: BF16 with no scales, or block FP8.
  BlockFp8View take_operand(int32_t rows, const QuantizedView& weights) {
    const int32_t columns = weights.columns;
    const int32_t pitch = round_up(columns, kAlignment);
    if (is_microscaled(weights.format)) return {take(RAGTILE_DTYPE_BFLOAT16, rows, columns, pitch)};
    return {take(RAGTILE_DTYPE_FLOAT8_E4M3, rows, columns, pitch),
            take(RAGTILE_DTYPE_FLOAT32, rows, ceil_div(columns, kSliceDepth))};
  }

  [[nodiscard]] size_t used() const { return used_; }
  [[nodiscard]] size_t most_used() const { return most_used_; }
  void reuse_from(size_t mark) { used_ = mark; }

 private:
  static constexpr int kSpacing = 256;  // whole cache lines

  uintptr_t start_;
  size_t used_ = 0;
  size_t most_used_ = 0;
};

class Planner {
 public:
  Planner(const Layer& layer, void* memory)
      : layer_(layer),
        slots_(layer.ids.rows * layer.ids.columns),
        workspace_(memory),
        sort_{layer.ids, layer.down.data.matrices, take_numbers(layer.down.data.matrices),
              take_numbers(slots_)} {}

  LayerPlan plan(bool can_fuse) && {
    steps_.emplace_back(sort_);
    const BlockFp8View gated = workspace_.take_operand(slots_, layer_.down);
    const size_t first_half = workspace_.used();
    const BlockFp8View inputs = scatter();
    if (can_fuse && inputs.scales.present() && gated.scales.present() && has_whole_panels()) {
      const GemmProblem gemm = product(inputs, layer_.gate_up, layer_.gate_up_bias, gated.data);
      steps_.emplace_back(GatedGemmProblem{gemm, {gated.scales, layer_.gating}});
    } else {
      gate(multiply(inputs, layer_.gate_up, layer_.gate_up_bias), gated);
    }
    workspace_.reuse_from(first_half);
    const View outputs = multiply(gated, layer_.down, layer_.down_bias);
    steps_.emplace_back(Combine{layer_.out, outputs, routing(layer_.weights)});
    return {std::move(steps_), workspace_.most_used()};
  }

 private:
  int32_t* take_numbers(int32_t count) {
    return static_cast<int32_t*>(workspace_.take(RAGTILE_DTYPE_INT32, count, 1).data);
  }

  [[nodiscard]] Routing routing(const View& weights = {}) const {
    return {sort_.rows, layer_.ids.columns, weights};
  }

  // Only then do a tile's gate rows, and its up rows, each have one weight scale.
  [[nodiscard]] bool has_whole_panels() const {
    return !layer_.interleaved && layer_.down.columns % formats::Fp8Squares::kBlockRows == 0;
  }

  BlockFp8View scatter() {
    const BlockFp8View rows = workspace_.take_operand(slots_, layer_.gate_up);
    if (rows.scales.present()) {
      steps_.emplace_back(QuantizingScatter{layer_.hidden, rows, routing()});
    } else {
      steps_.emplace_back(Scatter{layer_.hidden, rows.data, routing()});
    }
    return rows;
  }

  [[nodiscard]] GemmProblem product(const BlockFp8View& rows, const QuantizedView& weights,
                                    const View& bias, const View& out) const {
    return {.a = rows.data,
            .a_scales = rows.scales,
            .b = weights.data,
            .b_scales = weights.scales,
            .bias = bias,
            .out = out,
            .groups = {Groups::Kind::kEnds, sort_.experts, slots_, 0, sort_.ends},
            .max_sms = layer_.max_sms};
  }

  View multiply(const BlockFp8View& rows, const QuantizedView& weights, const View& bias) {
    const View out = workspace_.take(RAGTILE_DTYPE_BFLOAT16, slots_, weights.data.rows);
    const GemmProblem gemm = product(rows, weights, bias, out);
    steps_.push_back(rows.scales.present() ? Step(gemm) : DecodingGemmProblem{gemm, weights});
    return out;
  }

  void gate(const View& both, const BlockFp8View& out) {
    const GatedValues gated{Halves::of(both, layer_.interleaved), layer_.gating};
    steps_.push_back(out.scales.present() ? Step(QuantizingGate{gated, out})
                                          : Gate{gated, out.data});
  }

  const Layer& layer_;
  int32_t slots_;
  Workspace workspace_;
  Sort sort_;
  std::vector<Step> steps_;
};

}  // namespace

LayerPlan plan_layer(const Layer& layer, void* workspace, bool can_fuse) {
  return Planner(layer, workspace).plan(can_fuse);
}

}  // namespace ragtile::plan
