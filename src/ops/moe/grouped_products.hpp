#pragma once

#include "ops/moe/low_rank_products.hpp"

namespace ragtile {

// Plans the experts' two grouped GEMMs and the activation between them.
class GroupedProducts {
 public:
  // Takes the workspace for the activations.
  GroupedProducts(const Experts& experts, const Groups& groups, bool on_gpu, Workspace& workspace,
                  std::vector<LayerOp>& ops);

  // Whether the first GEMM applies the activation. Only then can it gather its rows.
  [[nodiscard]] bool fuses() const { return fuses_; }

  BlockFp8View take_input_of(const Projection& projection);

  // `row_tokens` is as in GatedGemm. An adapter gathers the plain tokens by `adapter_tokens`.
  void plan_first(const BlockFp8View& rows, const int32_t* row_tokens = nullptr,
                  const int32_t* adapter_tokens = nullptr);
  void plan_second(const View& out, bool zero_tail = false);

 private:
  void plan_adapted_gate(const View& both, const int32_t* adapter_tokens);
  View take_plain(int32_t columns);
  [[nodiscard]] MGroupedGemm product(const BlockFp8View& rows, const Projection& projection,
                                     const View& out) const;

  const Experts& experts_;
  Groups groups_;
  bool fuses_;
  Workspace& workspace_;
  std::vector<LayerOp>& ops_;
  LowRankProducts low_rank_;
  BlockFp8View gated_;
  // With adapters: the activations in BF16, and what the first adapter has changed of them in FP8.
  View plain_gated_;
  BlockFp8View change_;
};

}  // namespace ragtile
