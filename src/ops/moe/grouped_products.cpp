#include "ops/moe/grouped_products.hpp"

namespace ragtile {
namespace {

bool can_fuse_gating(const Experts& experts) {
  if (experts.up_rows == UpRows::kNone || experts.has_adapters()) return false;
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
      low_rank_(groups, on_gpu, workspace, ops),
      gated_(take_input_of(experts.down)),
      plain_gated_(gated_.data) {
  if (!experts.has_adapters() || experts.down.has_plain_rows()) return;
  plain_gated_ = take_plain(gated_.data.columns);
  if (experts.gate_up.adapter.present()) change_ = take_input_of(experts.down);
}

BlockFp8View GroupedProducts::take_input_of(const Projection& projection) {
  return workspace_.take_rows(projection.row_format, groups_.total_rows,
                              projection.weights.columns);
}

void GroupedProducts::plan_first(const BlockFp8View& rows, const int32_t* row_tokens,
                                 const int32_t* adapter_tokens) {
  const Projection& gate_up = experts_.gate_up;
  if (!fuses_) {
    const View both = experts_.preactivations.present()
                          ? experts_.preactivations
                          : workspace_.take(RAGTILE_DTYPE_BFLOAT16, groups_.total_rows,
                                            gate_up.weights.data.rows);
    ops_.emplace_back(product(rows, gate_up, both));
    if (experts_.has_adapters()) return plan_adapted_gate(both, adapter_tokens);
    return plan_gate(experts_, both, gated_, ops_, groups_);
  }
  // The other kernels write only BF16, so FP8 takes one more pass.
  const bool quantizes_after = !gate_up.is_block_fp8() && gated_.scales.present();
  const BlockFp8View out = quantizes_after ? BlockFp8View{take_plain(gated_.data.columns)} : gated_;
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
  if (change_.data.present()) {
    MGroupedGemm of_change =
        product(change_, experts_.down, workspace_.take(out.dtype, out.rows, out.columns));
    of_change.bias = {};
    ops_.emplace_back(of_change);
    ops_.emplace_back(AddRows{out, of_change.out, 1});
  }
  if (experts_.down.adapter.present()) low_rank_.add({plain_gated_}, experts_.down.adapter, out);
}

// An adapter moves the activations by less than a step of FP8, so its share is quantized apart.
void GroupedProducts::plan_adapted_gate(const View& both, const int32_t* adapter_tokens) {
  const View unadapted = change_.data.present() ? take_plain(gated_.data.columns) : View{};
  if (unadapted.present()) plan_gate(experts_, both, {unadapted}, ops_);
  if (const Adapter& adapter = experts_.gate_up.adapter; adapter.present())
    low_rank_.add(low_rank_.in_bfloat16(experts_.hidden.data, adapter_tokens), adapter, both);
  plan_gate(experts_, both, {plain_gated_}, ops_);
  if (gated_.scales.present())
    plan_copy(unadapted.present() ? unadapted : plain_gated_, gated_, ops_);
  if (!unadapted.present()) return;
  ops_.emplace_back(AddRows{unadapted, plain_gated_, -1});
  plan_copy(unadapted, change_, ops_);
}

View GroupedProducts::take_plain(int32_t columns) {
  return workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, groups_.total_rows, columns).data;
}

MGroupedGemm GroupedProducts::product(const BlockFp8View& rows, const Projection& projection,
                                      const View& out) const {
  Groups groups = groups_;
  groups.matrices = experts_.matrix_numbers();
  return projection.product(rows, out, groups, experts_.max_sms);
}

}  // namespace ragtile
