#include "ops/dense/plan.hpp"
#include "ops/limits.hpp"

namespace ragtile {

DensePlan plan_linear(const ragtile_tensor& x_tensor, const ragtile_quantized& weight_tensors,
                      const ragtile_tensor& out_tensor, const ragtile_linear_options& options,
                      std::optional<GivenWorkspace> given) {
  const Argument x(x_tensor, "x");
  const auto weight = QuantizedArgument::weights(weight_tensors, "weight");
  x.require_float();
  weight.data.require_same_device(x);
  weight.data.require_rank(2, 2, "[N, K]");
  x.require_axes({{"T"}, {"K", weight.view.columns}});
  const View& rows = x.view();
  const int32_t columns = weight.view.data.rows;
  check_gemm_sizes({2, {rows.rows, columns}}, 1);
  const Argument bias(options.bias, "bias");
  if (bias.view().present()) {
    bias.require_float();
    bias.require_same_device(x);
    bias.require_axes({{"N", columns}});
  }
  const Projection projection{
      row_format_for(weight.view.format, weight.name, options.activation_format), weight.view,
      bias.view()};
  weight.data.require_aligned_rows();

  const bool has_norm = options.norm.weight.dtype != RAGTILE_DTYPE_NONE;
  const bool is_ready = projection.has_plain_rows() && rows.dtype == RAGTILE_DTYPE_BFLOAT16 &&
                        !has_norm && has_gemm_layout(rows);
  Workspace workspace(given ? given->memory : nullptr);
  const BlockFp8View room =
      is_ready ? BlockFp8View{rows}
               : workspace.take_rows(projection.row_format, rows.rows, rows.columns);
  // The norm's kernels write only plain rows and block FP8.
  const View normalized =
      room.is_per_token() && has_norm
          ? workspace.take_rows(RAGTILE_FORMAT_BFLOAT16, rows.rows, rows.columns).data
          : View{};
  DensePlan plan{{}, workspace.most_used()};
  if (!given) return plan;

  const NormArgument norm(options.norm, x);
  const Argument out(out_tensor, "out");
  out.require_float();
  out.require_same_device(x);
  out.require_axes({{"T", rows.rows}, {"N", columns}});
  out.require_contiguous();
  const auto inputs = {
      &x, &weight.data, &weight.scales, &weight.global_scale, &weight.zero_points, &bias};
  out.require_writable(inputs);
  norm.sum.require_apart_from(inputs);
  norm.require_apart_from(out);
  const WorkspaceCheck check(given->memory, given->bytes, plan.workspace_bytes);
  check.require_apart_from(inputs);
  check.require_apart_from({&out, &norm.weight, &norm.residual, &norm.sum});

  const MGroupedGemm gemm = projection.product(room, out.view(), {.total_rows = rows.rows}, 0);
  if (room.is_per_token()) {
    if (has_norm) plan.ops.emplace_back(Normalize{rows, norm.norm, normalized});
    plan.ops.emplace_back(QuantizingConvert{has_norm ? normalized : rows, room});
  } else if (!is_ready && rows.dtype == RAGTILE_DTYPE_BFLOAT16 &&
             (norm.norm.present() || room.scales.present())) {
    const Normalize normalize = room.scales.present() ? Normalize{rows, norm.norm, {}, room}
                                                      : Normalize{rows, norm.norm, room.data};
    if (x_tensor.device.type == RAGTILE_DEVICE_CUDA) return {{Linear{normalize, gemm}}};
    plan.ops.emplace_back(normalize);
  } else if (room.scales.present()) {
    plan.ops.emplace_back(QuantizeProblem::for_gemm(rows, room));
  } else if (!is_ready) {
    plan.ops.emplace_back(Convert{rows, room.data});
  }
  plan.ops.emplace_back(gemm);
  return plan;
}

}  // namespace ragtile
