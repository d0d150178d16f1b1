#pragma once

#include "ops/moe/plan.hpp"

namespace ragtile {

// Plans the products with an adapter's factors. Each takes workspace for its packed factor.
class LowRankProducts {
 public:
  LowRankProducts(const Groups& groups, bool on_gpu, Workspace& workspace,
                  std::vector<LayerOp>& ops)
      : groups_(groups), on_gpu_(on_gpu), workspace_(workspace), ops_(ops) {}

  View take_thin(const Adapter& adapter);

  // The rows where they lie if they are BF16, and otherwise a copy.
  SourceRows in_bfloat16(const View& tokens, const int32_t* row_tokens);

  // `factor` is [E, r, L]. It returns `thin`.
  View shrink(const SourceRows& rows, const View& factor, const View& thin);
  // `factor` is [E, L, r].
  void expand(const View& thin, const View& factor, const View& out);

  // out += rows (b a)^T
  void add(const SourceRows& rows, const Adapter& adapter, const View& out) {
    expand(shrink(rows, adapter.a, take_thin(adapter)), adapter.b, out);
  }

  // For those that are wanted. `thin_dy` is dy b, and each row of dy may have a weight.
  void plan_gradients(const Adapter& adapter, const Adapter& gradients, const SourceRows& x,
                      const SourceRows& dy, const View& thin_dy, const float* row_weights);

 private:
  View pack(const View& factor, int row_step, int column_step);

  Groups groups_;
  bool on_gpu_;
  Workspace& workspace_;
  std::vector<LayerOp>& ops_;
};

}  // namespace ragtile
