#pragma once

#include "formats/quantized_view.hpp"
#include "formats/table.hpp"
#include "ops/transposed.hpp"

namespace ragtile {

// Allocates matrices from the caller's memory. With null memory it only finds the size.
class Workspace {
 public:
  explicit Workspace(void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  View take(ragtile_dtype dtype, int32_t rows, int32_t columns, int64_t row_stride = 0) {
    row_stride = max(row_stride, int64_t{columns});
    // NOLINTNEXTLINE(performance-no-int-to-ptr): sizing starts from null, which allows no offset
    void* const data = reinterpret_cast<void*>(start_ + used_);
    used_ += round_up(rows * row_stride * size_of(dtype), kSpacing);
    most_used_ = max(most_used_, used_);
    return {data, dtype, 1, rows, columns, 0, row_stride, 1};
  }

  int32_t* take_integers(int32_t count) {
    return static_cast<int32_t*>(take(RAGTILE_DTYPE_INT32, count, 1).data);
  }

  // A GEMM's rows. Plain ones have no scales.
  BlockFp8View take_rows(ragtile_format format, int32_t rows, int32_t columns) {
    const int32_t row_stride = round_up(columns, kRowAlignment);
    if (format == formats::BFloat16::kId)
      return {take(RAGTILE_DTYPE_BFLOAT16, rows, columns, row_stride)};
    const View data = take(RAGTILE_DTYPE_FLOAT8_E4M3, rows, columns, row_stride);
    const int32_t k_blocks = ceil_div(columns, kBlockK);
    if (format != formats::Fp8PerToken::kId)
      return {data, take(RAGTILE_DTYPE_FLOAT32, rows, k_blocks)};
    View scales = take(RAGTILE_DTYPE_FLOAT32, rows, 1);
    scales.columns = k_blocks;
    scales.column_stride = 0;
    return {data, scales};
  }

  // A patch writes a column of these at once, so columns are contiguous.
  View take_floats_by_patch(int32_t rows, int32_t columns) {
    // NOLINTNEXTLINE(readability-suspicious-call-argument): it is transposed back
    return take(RAGTILE_DTYPE_FLOAT32, columns, rows).transposed();
  }

  // Rows in block FP8, for quantizing both ways.
  BlockFp8View take_straight(int32_t rows, int32_t columns) {
    return {take(RAGTILE_DTYPE_FLOAT8_E4M3, rows, columns, round_up(columns, kRowAlignment)),
            take_floats_by_patch(rows, ceil_div(columns, kBlockK))};
  }

  // The transposed copy of groups whose rows have this length.
  BlockFp8View take_transposed(ragtile_format format, const Groups& groups, int32_t length) {
    const auto width = static_cast<int32_t>(transposed_columns(groups.total_rows, groups.count));
    const auto k_blocks =
        static_cast<int32_t>(transposed_k_blocks(groups.total_rows, groups.count));
    const View data =
        take(RAGTILE_DTYPE_FLOAT8_E4M3, length, width, round_up(width, kGroupAlignment));
    if (format == RAGTILE_FORMAT_FP8_1X128) return {data, take_floats_by_patch(length, k_blocks)};
    return {data, take(RAGTILE_DTYPE_FLOAT32, ceil_div(length, kBlockK), k_blocks), true};
  }

  [[nodiscard]] size_t used() const { return used_; }
  [[nodiscard]] size_t most_used() const { return most_used_; }
  void reuse_from(size_t mark) { used_ = mark; }

 private:
  static constexpr int kSpacing = 256;  // whole cache lines

  uintptr_t start_;
  size_t used_ = 0;
  size_t most_used_ = kRowAlignment;  // so that a caller's allocation is never null
};

}  // namespace ragtile
