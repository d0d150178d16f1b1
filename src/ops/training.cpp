#include "ops/training.hpp"

#include <optional>
#include <utility>

#include "ops/limits.hpp"

namespace ragtile {
namespace {

using Kind = Groups::Kind;

Groups groups_of(const Argument& offs, int64_t rows, const Argument& neighbour) {
  offs.require_dtype({RAGTILE_DTYPE_INT32});
  offs.require_rank(1, 1, "[G]");
  offs.require_same_device(neighbour);
  const View& ends = offs.view();
  require_group_limit("offs", ends.columns, "groups");
  return {.kind = Kind::kEnds,
          .count = ends.columns,
          .total_rows = static_cast<int32_t>(rows),
          .numbers = static_cast<const int32_t*>(ends.data),
          .stride = ends.column_stride};
}

// Block FP8 whose shape the caller checks: a transposed copy of groups has extra scales.
struct BlockFp8Argument {
  BlockFp8Argument(const ragtile_quantized& quantized, std::string_view name)
      : data(quantized.data, name, ".data"),
        scales(quantized.scales, name, ".scales"),
        view{data.view(), scales.view(), quantized.format == RAGTILE_FORMAT_FP8_128X128} {
    require(view.is_128x128 || quantized.format == RAGTILE_FORMAT_FP8_1X128, name, ".format is ",
            static_cast<int>(quantized.format), "; it must be one of the two block FP8 formats");
    require(quantized.scale_layout == RAGTILE_SCALES_ROW_MAJOR, name,
            ".scale_layout is not row-major, the only layout of block FP8");
    data.require_dtype({RAGTILE_DTYPE_FLOAT8_E4M3});
    scales.require_dtype({RAGTILE_DTYPE_FLOAT32});
    scales.require_same_device(data);
  }

  void require_shape(int32_t rank, int64_t matrices, int64_t rows, int64_t columns,
                     int64_t k_blocks, std::string_view reason) const {
    data.require_shape(Shape::of(rank, matrices, rows, columns), reason);
    const int64_t block_rows =
        view.is_128x128 ? ceil_div(rows, formats::Fp8_128x128::kBlockRows) : rows;
    scales.require_shape(Shape::of(rank, matrices, block_rows, k_blocks),
                         "one scale for each block");
  }

  void require_transposed_groups(int64_t rows, const Groups& groups) const {
    require_shape(2, 1, rows, transposed_columns(groups.total_rows, groups.count),
                  transposed_k_blocks(groups.total_rows, groups.count),
                  "[C, M + 32 G], a transposed copy of G groups in [M, C]");
  }

  void require_output_for(const Argument& x, const Argument& other) const {
    data.require_same_device(x);
    data.require_writable({&x, &other});
    scales.require_writable({&x, &other});
    scales.require_apart_from({&data});
    data.require_aligned_rows();
  }

  void require_apart_from(const BlockFp8Argument& other) const {
    data.require_apart_from({&other.data, &other.scales});
    scales.require_apart_from({&other.data, &other.scales});
  }

  Argument data;
  Argument scales;
  BlockFp8View view;
};

}  // namespace

BothWaysProblem check_both_ways(const ragtile_tensor& x_tensor, const ragtile_tensor& offs_tensor,
                                const ragtile_quantized* out_tensors,
                                const ragtile_quantized* transposed_tensors,
                                const ragtile_quantize_options& options) {
  require(!options.find_global_scale && !options.zero_extend && !options.keep_global_scale &&
              options.method == RAGTILE_QUANTIZE_NEAREST &&
              options.importance.dtype == RAGTILE_DTYPE_NONE,
          "an option other than pow2_scales is set; quantizing both ways has no other");
  const Argument x(x_tensor, "x");
  const Argument offs(offs_tensor, "offs");
  const bool grouped = offs.view().present();
  x.require_float();
  x.require_rank(2, grouped ? 2 : 3, grouped ? "[M, C]" : "a matrix or a stack of matrices");
  const int32_t matrices = x.view().matrices;
  const int32_t rows = x.view().rows;
  const int32_t columns = x.view().columns;

  Fp8Copies copies{.pow2_scales = options.pow2_scales};
  const Groups groups = grouped ? groups_of(offs, rows, x) : Groups{.total_rows = rows};
  check_transposed_sizes(x.shape(), grouped ? groups.count : 0);
  std::optional<BlockFp8Argument> out;
  if (out_tensors != nullptr) {
    out.emplace(*out_tensors, "out");
    require(!grouped || !out->view.is_128x128,
            "out has format fp8_128x128; with offs it must be fp8_1x128");
    out->require_shape(x.rank(), matrices, rows, columns, ceil_div(columns, kBlockK),
                       "the shape of x");
    out->require_output_for(x, offs);
    copies.straight = out->view;
  }
  if (transposed_tensors != nullptr) {
    const BlockFp8Argument transposed(*transposed_tensors, "transposed");
    if (grouped) {
      transposed.require_transposed_groups(columns, groups);
    } else {
      transposed.require_shape(x.rank(), matrices, columns, rows, ceil_div(rows, kBlockK),
                               "the shape of x, transposed");
    }
    transposed.require_output_for(x, offs);
    if (out) transposed.require_apart_from(*out);
    copies.transposed = transposed.view;
  }

  // A transposed view is read along its columns, which only swaps the two results.
  if (!grouped && x.view().row_stride == 1 && x.view().column_stride != 1) {
    std::swap(copies.straight, copies.transposed);
    return {x.view().transposed(), {matrices, rows, {.total_rows = columns}}, copies};
  }
  return {x.view(), {matrices, columns, groups}, copies};
}

Requantize check_requantize(const ragtile_quantized& weights_tensors,
                            const ragtile_quantized& transposed_tensors) {
  const QuantizedArgument weights(weights_tensors, "weights");
  const QuantizedView& view = weights.view;
  check_transposed_sizes(weights.shape(), 0);
  const BlockFp8Argument transposed(transposed_tensors, "transposed");
  require(transposed.view.is_128x128, "transposed has format fp8_1x128; it must be fp8_128x128");
  transposed.require_shape(weights.data.rank(), view.data.matrices, view.columns, view.data.rows,
                           ceil_div(view.data.rows, kBlockK),
                           "the shape of the weights, transposed");
  transposed.require_output_for(weights.data, weights.scales);
  transposed.data.require_apart_from({&weights.global_scale, &weights.zero_points});
  transposed.scales.require_apart_from({&weights.global_scale, &weights.zero_points});
  return {
      view, {view.data.matrices, view.columns, {.total_rows = view.data.rows}}, transposed.view};
}

KGroupedGemm check_weight_gradient(const ragtile_quantized& dy_tensors,
                                   const ragtile_quantized& x_tensors,
                                   const ragtile_tensor& offs_tensor,
                                   const ragtile_tensor& out_tensor,
                                   const ragtile_weight_gradient_options& options) {
  const BlockFp8Argument dy(dy_tensors, "dy");
  const BlockFp8Argument x(x_tensors, "x");
  require(!dy.view.is_128x128, "dy has format fp8_128x128; it must be fp8_1x128");
  require(x.view.is_128x128, "x has format fp8_1x128; it must be fp8_128x128");
  x.data.require_same_device(dy.data);

  const Argument offs(offs_tensor, "offs");
  const int64_t rows = dy.view.data.columns - transposed_columns(0, offs.view().columns);
  const Groups groups = groups_of(offs, max(rows, int64_t{0}), dy.data);
  dy.require_transposed_groups(dy.view.data.rows, groups);
  x.require_transposed_groups(x.view.data.rows, groups);

  const Argument out(out_tensor, "out");
  out.require_float();
  if (options.accumulate) out.require_dtype({RAGTILE_DTYPE_FLOAT32});
  out.require_same_device(dy.data);
  out.require_shape({3, {groups.count, dy.view.data.rows, x.view.data.rows}},
                    "for each group, the rows of dy by the rows of x");
  out.require_contiguous();
  out.require_writable({&dy.data, &dy.scales, &x.data, &x.scales, &offs});
  check_weight_gradient_sizes(out.shape());
  const int32_t max_sms = checked_max_sms(options.max_sms);

  dy.data.require_aligned_rows();
  x.data.require_aligned_rows();
  return {{.a = dy.view.data,
           .a_scales = dy.view.scales,
           .b = x.view.data,
           .b_scales = x.view.scales,
           .out = out.view(),
           .groups = groups,
           .accumulate = options.accumulate,
           .max_sms = max_sms}};
}

BiasGradientProblem check_bias_gradient(const ragtile_tensor& dy_tensor,
                                        const ragtile_tensor& offs_tensor,
                                        const ragtile_tensor& out_tensor) {
  const Argument dy(dy_tensor, "dy");
  dy.require_float();
  dy.require_rank(2, 2, "[M, N]");
  const Argument offs(offs_tensor, "offs");
  const Groups groups = groups_of(offs, dy.view().rows, dy);
  const Argument out(out_tensor, "out");
  out.require_dtype({RAGTILE_DTYPE_FLOAT32});
  out.require_same_device(dy);
  out.require_shape({2, {groups.count, dy.view().columns}}, "one row of dy for each group");
  out.require_writable({&dy, &offs});
  return {dy.view(), out.view(), groups};
}

}  // namespace ragtile
