// A plan is the list of operations that a backend runs for a layer, and the memory between them.
#pragma once

#include <variant>
#include <vector>

#include "ops/gemm.hpp"
#include "ops/moe/backward.hpp"
#include "ops/moe/gradient_ops.hpp"
#include "ops/moe/layer.hpp"
#include "ops/moe/workspace.hpp"
#include "ops/quantize.hpp"
#include "ops/streaming_gemm.hpp"
#include "ops/training.hpp"

namespace ragtile {

struct GatedOutput {
  View scales;  // absent for BF16
  Gating gating;
  View preactivations = {};  // optional, and only for block FP8: BF16 [1, M, 2 I]
};

// An expert's first GEMM, with the gating in its epilogue. `gemm.b` is [G, 2 I, K], and `gemm.out`
// is [1, M, I]. It is BF16, unless the weights are block FP8. Then so is it, the gate rows must
// come first, and I must be a multiple of 128. K is never 0.
struct GatedGemm {
  static constexpr bool kGpuOnly = true;  // the CPU gains nothing by fusing

  MGroupedGemm gemm;
  // If given, each of the M rows is this row of `gemm.a`. K must then be a multiple of 16, and
  // the scales of `gemm.a` contiguous.
  const int32_t* row_tokens;
  Interleaving interleaving;
  GatedOutput output;

  [[nodiscard]] bool has_work() const { return gemm.has_work(); }
};

// A product of block FP8 with a BF16 result. Its rows are gathered as in GatedGemm.
struct GatheringGemm {
  static constexpr bool kGpuOnly = true;

  MGroupedGemm gemm;
  const int32_t* row_tokens;

  [[nodiscard]] bool has_work() const { return gemm.has_work(); }
};

// A streaming product, whose FP8 rows may still be BF16. Hopper's kernel quantizes them as it
// goes. That would hold up the portable one, so there another kernel first writes them to `room`.
struct QuantizingGemm {
  static constexpr bool kGpuOnly = true;

  StreamingGemm gemm;
  BlockFp8View room;

  [[nodiscard]] bool quantizes() const { return room.scales.present() && !gemm.a_scales.present(); }
};

// The same product of the routed experts and of the shared one.
struct SharedStreaming {
  static constexpr bool kGpuOnly = true;

  QuantizingGemm routed;
  QuantizingGemm shared;

  [[nodiscard]] bool can_share_a_kernel() const {
    return routed.gemm.formats() == shared.gemm.formats() && routed.gemm.max_sms == 0 &&
           is_block_fp8(routed.gemm.weights) == is_block_fp8(shared.gemm.weights);
  }
};

using LayerOp =
    std::variant<Sort, Scatter, QuantizingScatter, CodeScatter, MGroupedGemm, GatedGemm, Gate,
                 QuantizingGate, Combine, Convert, QuantizingConvert, QuantizeProblem,
                 QuantizingGemm, SharedStreaming, EarlyCombine, GatheringGemm, KGroupedGemm,
                 BothWaysProblem, PlainTranspose, Requantize, WeightScatter, ActivationGradient,
                 BiasProducts, RouterGradient, BiasGradientProblem, PackFactor, AddRows, Shrink,
                 Expand, FactorGradient>;

struct LayerPlan {
  std::vector<LayerOp> ops;
  size_t workspace_bytes;
};

// Chooses a plan from the sizes alone. Every plan gives the same bits.
LayerPlan plan_layer(const Layer& layer, void* workspace, bool on_gpu);

// Enough for the plan of this layer, and of the same layer with fewer tokens.
size_t workspace_size(const Layer& layer, bool on_gpu);

// Whether a GEMM with a result of `columns` had better gather the tokens than have them scattered.
bool gathering_pays(const View& tokens, const Groups& groups, int32_t columns,
                    bool decodes_to_bfloat16);

// It is taken even if it is not used, so that any layout of the tokens needs the same workspace.
BlockFp8View take_token_copy(const Experts& layer, Workspace& workspace);

// What the first GEMM gathers from: the tokens where they lie, or `copy`, which `ops` then fill.
BlockFp8View plan_tokens(const Experts& layer, bool gemm_quantizes, const BlockFp8View& copy,
                         std::vector<LayerOp>& ops);

// Adds the operation that writes plain rows to `copy`, in its format, and returns `copy`.
BlockFp8View plan_copy(const View& rows, const BlockFp8View& copy, std::vector<LayerOp>& ops,
                       const Groups& groups = {});

// Adds the operation that applies the activation to the first GEMM's result.
void plan_gate(const Experts& experts, const View& both, const BlockFp8View& out,
               std::vector<LayerOp>& ops, const Groups& groups = {});

// Runs two streaming GEMMs on the rows where they lie. It is for a GPU, and needs at least one
// slot.
LayerPlan plan_streaming(const Layer& layer, void* workspace);

// Sorts the slots by expert, and runs two grouped GEMMs.
LayerPlan plan_batched(const Layer& layer, void* workspace, bool on_gpu);

// Runs two grouped GEMMs on the rows as they are grouped.
LayerPlan plan_layer(const MaskedLayer& layer, void* workspace, bool on_gpu);

size_t workspace_size(const MaskedLayer& layer, bool on_gpu);

// Computes the gradients that are wanted, and nothing else.
LayerPlan plan_layer(const BackwardPass& pass, void* workspace, bool on_gpu);

}  // namespace ragtile
