#include "ops/gemm.hpp"

#include "ops/limits.hpp"

namespace ragtile {
namespace {

using Kind = Groups::Kind;

const char* name_of(Kind kind) { return kind == Kind::kCounts ? "counts" : "offs"; }

void check_operands(const Argument& a, const QuantizedArgument& b, Kind kind) {
  b.data.require_same_device(a);
  const int32_t groups = b.view.data.matrices;
  if (kind == Kind::kWhole) {
    require(groups == 1, "b has shape ", b.shape(), "; it must be one matrix, [N, K]");
  } else {
    b.data.require_rank(3, 3, "[G, N, K]");
    require_group_limit("b", groups, "groups");
  }
  if (kind == Kind::kCounts) {
    require(a.rank() == 3 && a.view().matrices == groups, "a has shape ", a.shape(),
            "; it must be [G, capacity, K], and b has G = ", groups);
  } else {
    a.require_rank(2, 2, "[M, K]");
  }
  require(a.view().columns == b.view.columns, "a has shape ", a.shape(), " and b has shape ",
          b.shape(), "; their last dimensions, K, must be equal");
  require(int64_t{a.view().matrices} * a.view().rows <= RAGTILE_MAX_ROWS, "a has shape ", a.shape(),
          "; the limit is ", RAGTILE_MAX_ROWS, " rows");
}

// Rows of one k block fit both FP8 formats, and then take the one with less rounding.
ragtile_format format_of_rows(const QuantizedView& rows, ragtile_format weights) {
  const bool is_per_token = rows.format == RAGTILE_FORMAT_FP8_1X128 &&
                            (rows.scales.empty() || is_one_for_each_row(rows.scales)) &&
                            multiplies({RAGTILE_FORMAT_FP8_PER_TOKEN, weights}) &&
                            (rows.columns > kBlockK || !multiplies({rows.format, weights}));
  return is_per_token ? RAGTILE_FORMAT_FP8_PER_TOKEN : rows.format;
}

MGroupedGemm check_product(ragtile_format a_format, const Argument& a, const Argument& a_scales,
                           const QuantizedArgument& b, Kind kind,
                           const ragtile_tensor& numbers_tensor, const ragtile_tensor& out_tensor,
                           const ragtile_gemm_options& options) {
  require_gemm_pair({a_format, b.view.format});
  check_operands(a, b, kind);
  const View& rows = a.view();
  const View& weights = b.view.data;

  const Argument numbers(numbers_tensor, name_of(kind));
  if (kind != Kind::kWhole) {
    numbers.require_dtype({RAGTILE_DTYPE_INT32});
    numbers.require_same_device(a);
    numbers.require_shape({1, {weights.matrices}}, "one entry for each group of b");
  }

  const Argument bias(options.bias, "bias");
  if (bias.view().present()) {
    bias.require_float();
    bias.require_same_device(a);
    const int32_t rank = kind == Kind::kWhole && bias.rank() != 2 ? 1 : 2;
    bias.require_shape(Shape::of(rank, 1, weights.matrices, weights.rows),
                       "one value for each row of b");
  }

  const Argument out(out_tensor, "out");
  out.require_float();
  out.require_same_device(a);
  out.require_shape(Shape::of(a.rank(), rows.matrices, rows.rows, weights.rows),
                    "the rows of a by the rows of b");
  out.require_contiguous();
  out.require_writable(
      {&a, &a_scales, &b.data, &b.scales, &b.global_scale, &b.zero_points, &numbers, &bias});
  const int32_t max_sms = checked_max_sms(options.max_sms);

  const Groups groups{.kind = kind,
                      .count = weights.matrices,
                      .total_rows = rows.matrices * rows.rows,
                      .capacity = rows.rows,
                      .numbers = static_cast<const int32_t*>(numbers.view().data),
                      .stride = numbers.view().column_stride};
  check_gemm_sizes(out.shape(), groups.count);

  // Layouts come last, so that a caller who copies an operand does not do so in vain.
  a.require_aligned_rows();
  b.data.require_aligned_rows();
  const GemmProblem problem{.a = a.as_one_matrix(),
                            .a_scales = a_scales.as_one_matrix(),
                            .b = weights,
                            .b_scales = b.view.scales,
                            .bias = bias.view(),
                            .out = out.as_one_matrix(),
                            .groups = groups,
                            .zero_tail = !options.keep_tail,
                            .max_sms = max_sms};
  return {problem, a_format, b.view};
}

}  // namespace

MGroupedGemm check_gemm(const ragtile_quantized& a, const ragtile_quantized& b, Kind kind,
                        const ragtile_tensor& numbers, const ragtile_tensor& out,
                        const ragtile_gemm_options& options) {
  const auto check = [&](ragtile_format format, const Argument& data, const Argument& scales) {
    return check_product(format, data, scales, QuantizedArgument::weights(b, "b"), kind, numbers,
                         out, options);
  };
  if (a.format != formats::BFloat16::kId) {
    const QuantizedArgument rows(a, "a");
    return check(format_of_rows(rows.view, b.format), rows.data, rows.scales);
  }
  const Argument rows(a.data, "a", ".data");
  const Argument no_scales(a.scales, "a", ".scales");
  rows.require_dtype({RAGTILE_DTYPE_BFLOAT16});
  require(!no_scales.view().present(), "a.scales is given, but plain rows have none");
  return check(a.format, rows, no_scales);
}

void check_groups(const Groups& groups) {
  for (int32_t group = 0; group < groups.count; ++group) {
    if (groups.is_valid(group)) continue;
    const bool counts = groups.kind == Kind::kCounts;
    fail(RAGTILE_INVALID_VALUE, name_of(groups.kind), "[", group, "] is ", groups.number(group),
         "; group ", group, counts ? " must have from " : " must end at a row from ",
         counts ? 0 : groups.rows(group).begin, " to ",
         counts ? groups.capacity : groups.total_rows,
         counts ? " rows, the capacity of a" : ", between its start and the last row");
  }
}

}  // namespace ragtile
