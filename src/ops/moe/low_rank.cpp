#include "ops/moe/low_rank_products.hpp"

namespace ragtile {

Adapter check_adapter(const ragtile_adapter& adapter, std::string_view name,
                      const Argument& neighbour, const Shape& shape) {
  const Argument a(adapter.a, name, "'s a");
  const Argument b(adapter.b, name, "'s b");
  if (!a.view().present() && !b.view().present()) return {};
  const auto [experts, rows, columns] = shape.sizes;
  for (const Argument* factor : {&a, &b}) {
    factor->require_float();
    factor->require_same_device(neighbour);
  }
  const int64_t rank = a.view().rows;
  a.require_shape({3, {experts, rank, columns}}, "[E, r, K]");
  b.require_shape({3, {experts, rows, rank}}, "[E, N, r]");
  require(rank > 0 && rank <= RAGTILE_MAX_ADAPTER_RANK, name, " has rank ", rank,
          "; it must be from 1 to ", RAGTILE_MAX_ADAPTER_RANK);
  require(experts * round_up(max(max(rows, columns), rank), kLengthStep) <= RAGTILE_MAX_ROWS, name,
          " is for weights of shape ", shape, "; E times each other size must be at most ",
          RAGTILE_MAX_ROWS);
  return {a.view(), b.view()};
}

View LowRankProducts::take_thin(const Adapter& adapter) {
  return workspace_.take(RAGTILE_DTYPE_BFLOAT16, groups_.total_rows,
                         round_up(adapter.a.rows, kRankStep));
}

SourceRows LowRankProducts::in_bfloat16(const View& tokens, const int32_t* row_tokens) {
  // The room is taken even if it is not used, so that any layout needs the same.
  const BlockFp8View copy =
      workspace_.take_rows(RAGTILE_FORMAT_BFLOAT16, tokens.rows, tokens.columns);
  const bool in_place = tokens.dtype == RAGTILE_DTYPE_BFLOAT16 && tokens.has_aligned_rows();
  return {in_place ? tokens : plan_copy(tokens, copy, ops_).data, row_tokens};
}

View LowRankProducts::shrink(const SourceRows& rows, const View& factor, const View& thin) {
  const View packed = pack(factor, kRankStep, kLengthStep);
  ops_.emplace_back(Shrink{rows, packed, thin, groups_});
  return thin;
}

void LowRankProducts::expand(const View& thin, const View& factor, const View& out) {
  const View packed = on_gpu_ ? pack(factor, kLengthStep, kRankStep)
                              : pack(factor.transposed(), kRankStep, kLengthStep).transposed();
  ops_.emplace_back(Expand{thin, packed, out, groups_});
}

void LowRankProducts::plan_gradients(const Adapter& adapter, const Adapter& gradients,
                                     const SourceRows& x, const SourceRows& dy, const View& thin_dy,
                                     const float* row_weights) {
  if (gradients.a.present())
    ops_.emplace_back(FactorGradient{thin_dy, row_weights, x, gradients.a, groups_});
  if (gradients.b.present()) {
    const View thin_x = shrink(x, adapter.a, take_thin(adapter));
    ops_.emplace_back(FactorGradient{thin_x, row_weights, dy, gradients.b.transposed(), groups_});
  }
}

View LowRankProducts::pack(const View& factor, int row_step, int column_step) {
  const int32_t rows = round_up(factor.rows, row_step);
  View packed = workspace_.take(RAGTILE_DTYPE_BFLOAT16, factor.matrices * rows,
                                round_up(factor.columns, column_step));
  packed.matrices = factor.matrices;
  packed.rows = rows;
  packed.matrix_stride = rows * packed.row_stride;
  ops_.emplace_back(PackFactor{factor, packed});
  return packed;
}

}  // namespace ragtile
