#include "ops/moe/grouped_products.hpp"

namespace ragtile {
namespace {

bool can_fuse_gating(const Experts& experts) {
  if (experts.up_rows == UpRows::kNone) return false;
  if (!experts.gate_up.is_block_fp8()) return !experts.preactivations.present();
  if (experts.down.row_format != RAGTILE_FORMAT_FP8_1X128) return false;
  // A tile is one k block of the second GEMM's rows: 128 gate rows, and their up rows.
  return experts.up_rows == UpRows::kAfterGate &&
         experts.down.weights.columns % formats::Fp8_128x128::kBlockRows == 0;
}

}  // namespace

GroupedProducts::GroupedProducts(const Experts& experts, const Groups& groups, bool on_gpu,
                                 Workspace& workspace, std::vector<LayerOp>& ops)
    : experts_(experts),
      groups_(groups),
      fuses_(on_gpu && can_fuse_gating(experts)),
      workspace_(workspace),
      ops_(ops),
      gated_(take_input_of(experts.down)) {}

BlockFp8View GroupedProducts::take_input_of(const Projection& projection) {
  return workspace_.take_rows(projection.row_format, groups_.total_rows,
                              projection.weights.columns);
}

void GroupedProducts::plan_first(const BlockFp8View& rows, const int32_t* row_tokens) {
  const Projection& gate_up = experts_.gate_up;
  if (!fuses_) {
    const View both = experts_.preactivations.present()
                          ? experts_.preactivations
                          : workspace_.take(RAGTILE_DTYPE_BFLOAT16, groups_.total_rows,
                                            gate_up.weights.data.rows);
    ops_.emplace_back(product(rows, gate_up, both));
    return plan_gate(experts_, both, gated_, ops_, groups_);
  }
  // The other kernels write only BF16, so FP8 takes one more pass.
  const bool quantizes_after = !gate_up.is_block_fp8() && gated_.scales.present();
  const BlockFp8View out =
      quantizes_after
          ? workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, gated_.data.rows, gated_.data.columns)
          : gated_;
  ops_.emplace_back(GatedGemm{product(rows, gate_up, out.data),
                              row_tokens,
                              experts_.interleaving(),
                              {out.scales, experts_.gating, experts_.preactivations}});
  if (quantizes_after) plan_copy(out.data, gated_, ops_, groups_);
}

void GroupedProducts::plan_second(const View& out, bool zero_tail) {
  MGroupedGemm second = product(gated_, experts_.down, out);
  second.zero_tail = zero_tail;
  ops_.emplace_back(second);
}

MGroupedGemm GroupedProducts::product(const BlockFp8View& rows, const Projection& projection,
                                      const View& out) const {
  Groups groups = groups_;
  groups.matrices = experts_.matrix_numbers();
  return projection.product(rows, out, groups, experts_.max_sms);
}

}  // namespace ragtile
