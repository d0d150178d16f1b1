#include "ops/quantize.hpp"

#include "formats/table.hpp"
#include "ops/arguments.hpp"

namespace ragtile {
namespace {

// A stack of small matrices would leave threads idle. Where nothing depends on which matrix a row
// belongs to, it is one tall matrix.
void merge_matrices(View& plain, QuantizedView& quantized) {
  const bool rows_stand_alone = formats::info_of(quantized.format).block_rows == 1 &&
                                !quantized.swizzled && quantized.global_scale.columns <= 1 &&
                                quantized.global_scale.rows <= 1;
  if (!rows_stand_alone || plain.rows != quantized.data.rows || plain.matrices == 0) return;
  const auto merged_plain = plain.as_one_matrix();
  const auto merged_data = quantized.data.as_one_matrix();
  const auto merged_scales = quantized.scales.as_one_matrix();
  const auto merged_zero_points = quantized.zero_points.as_one_matrix();
  if (!merged_plain || !merged_data || !merged_scales || !merged_zero_points) return;
  plain = *merged_plain;
  quantized.data = *merged_data;
  quantized.scales = *merged_scales;
  quantized.zero_points = *merged_zero_points;
}

bool is_search(ragtile_quantize_method method, ragtile_format format) {
  if (method == RAGTILE_QUANTIZE_NEAREST) return false;
  require(method == RAGTILE_QUANTIZE_SEARCH, "method is ", static_cast<int>(method),
          "; it must be a RAGTILE_QUANTIZE value");
  require(formats::info_of(format).has_search, "method is search, but ", formats::name_of(format),
          " has no search");
  return true;
}

View checked_importance(const Argument& importance, const Argument& x, bool search) {
  View view = importance.view();
  if (!view.present()) return view;
  require(search, importance, " is given, but method is nearest; only the search uses it");
  importance.require_dtype({RAGTILE_DTYPE_FLOAT32});
  importance.require_same_device(x);
  importance.require_rank(1, 2, "[K] or [G, K]");
  importance.require_shape(Shape::of(importance.rank(), 1, x.view().matrices, x.view().columns),
                           "one value for each column of x");
  view.rows = x.view().matrices;  // a single row has a stride of 0
  return view;
}

}  // namespace

QuantizeProblem check_quantize(const ragtile_tensor& x_tensor, const ragtile_quantized& out_tensors,
                               const ragtile_quantize_options& options) {
  const Argument x(x_tensor, "x");
  x.require_float();
  const QuantizedArgument out(out_tensors, "out");
  out.data.require_same_device(x);
  out.scales.require_dtype({formats::info_of(out.view.format).scale_dtype});
  if (out.view.global_scale.present()) out.global_scale.require_rank(0, 1, "[] or [G]");

  const View& data = out.view.data;
  if (options.zero_extend) {
    const bool fits = x.rank() == out.data.rank() && x.view().matrices == data.matrices &&
                      x.view().rows <= data.rows && x.view().columns <= out.view.columns;
    require(fits, "x has shape ", x.shape(), "; it must fit inside out, which is ", out.shape());
  } else {
    x.require_shape(out.shape(), "the shape of out");
  }
  const bool search = is_search(options.method, out.view.format);
  const Argument importance(options.importance, "importance");
  const View weights = checked_importance(importance, x, search);
  out.data.require_writable({&x, &out.global_scale, &importance});
  out.scales.require_writable({&x, &out.global_scale, &importance});
  out.scales.require_apart_from({&out.data});
  out.zero_points.require_writable({&x, &importance});
  out.zero_points.require_apart_from({&out.data, &out.scales});

  const char* format = formats::name_of(out.view.format);
  require(!options.pow2_scales || out.view.scales.dtype == RAGTILE_DTYPE_FLOAT32,
          "pow2_scales is set, but ", format, " has no such option");
  Find find =
      out.view.global_scale.present() && !options.keep_global_scale ? Find::kZeros : Find::kNone;
  if (options.find_global_scale) {
    find = Find::kAll;
    require(!options.keep_global_scale, "find_global_scale and keep_global_scale are both set");
    require(out.view.global_scale.present(), "find_global_scale is set, but ", format, " has none");
    require(out.view.global_scale.columns == data.matrices, out.global_scale, " has shape ",
            out.global_scale.shape(), "; find_global_scale writes one value for each of the ",
            data.matrices, " matrices");
    out.global_scale.require_writable({&x, &importance});
  }
  QuantizeProblem problem{.x = x.view(),
                          .out = out.view,
                          .pow2_scales = options.pow2_scales,
                          .find = find,
                          .search = search,
                          .importance = weights};
  if (weights.row_stride == 0) merge_matrices(problem.x, problem.out);
  return problem;
}

bool is_per_token(const ragtile_quantized& out) {
  return out.format == RAGTILE_FORMAT_FP8_1X128 &&
         Argument(out.scales, "out", ".scales").view().column_stride == 0;
}

QuantizingConvert check_quantize_per_token(const ragtile_tensor& x_tensor,
                                           const ragtile_quantized& out_tensors,
                                           const ragtile_quantize_options& options) {
  const Argument x(x_tensor, "x");
  x.require_float();
  const QuantizedArgument out(out_tensors, "out");
  out.data.require_same_device(x);
  x.require_shape(out.shape(), "the shape of out, as rows with one scale each are not padded");
  require(!options.pow2_scales && !options.find_global_scale && !options.zero_extend &&
              options.method == RAGTILE_QUANTIZE_NEAREST &&
              options.importance.dtype == RAGTILE_DTYPE_NONE,
          "out has one scale for each row, which takes no options");
  ragtile_tensor distinct = out_tensors.scales;
  distinct.shape[distinct.rank - 1] = 1;
  const Argument scales(distinct, "out", ".scales");
  out.data.require_writable({&x});
  scales.require_writable({&x});
  scales.require_apart_from({&out.data});
  out.data.require_aligned_rows();
  return {x.as_one_matrix(), {out.data.as_one_matrix(), out.scales.as_one_matrix()}};
}

void check_importance_values(const View& importance) {
  const int32_t rows = importance.row_stride == 0 ? min(importance.rows, 1) : importance.rows;
  for (int32_t matrix = 0; matrix < rows; ++matrix) {
    for (int32_t column = 0; column < importance.columns; ++column) {
      const float value = *importance.at<float>(0, matrix, column);
      require(is_finite(value) && value >= 0, "importance is ", value, " for column ", column,
              " of matrix ", matrix, "; it must be finite and not negative");
    }
  }
}

DequantizeProblem check_dequantize(const ragtile_quantized& q_tensors,
                                   const ragtile_tensor& out_tensor) {
  const QuantizedArgument q(q_tensors, "q");
  const Argument out(out_tensor, "out");
  out.require_float();
  out.require_same_device(q.data);
  out.require_shape(q.shape(), "the shape of q");
  out.require_writable({&q.data, &q.scales, &q.global_scale, &q.zero_points});
  DequantizeProblem problem{q.view, out.view()};
  merge_matrices(problem.out, problem.q);
  return problem;
}

}  // namespace ragtile
