#include "ops/limits.hpp"

#include "core/groups.hpp"
#include "ops/transposed.hpp"

namespace ragtile {
namespace {

// An output has at most kMaxTiles tiles of this size, which keeps every work index within 32 bits.
constexpr int kTileRows = 128;
constexpr int kTileColumns = 256;
constexpr int64_t kMaxTiles = int64_t{1} << 30;

// As a stack [matrices, rows, columns].
std::array<int64_t, 3> padded(const Shape& shape) {
  std::array<int64_t, 3> sizes = {1, 1, 1};
  for (int axis = 0; axis < shape.rank; ++axis) sizes[3 - shape.rank + axis] = shape.sizes[axis];
  return sizes;
}

bool product_is_within(int64_t first, int64_t second, int64_t limit) {
  return second == 0 || first <= limit / second;
}

void check_output_sizes(const Shape& out) {
  const auto [matrices, rows, columns] = padded(out);
  require(product_is_within(matrices, rows, RAGTILE_MAX_ROWS), "out has shape ", out,
          "; the limit is ", RAGTILE_MAX_ROWS, " rows in all");
  require(columns <= RAGTILE_MAX_COLUMNS, "out has shape ", out, "; the limit is ",
          RAGTILE_MAX_COLUMNS, " columns");
  require(product_is_within(matrices * rows, columns, RAGTILE_MAX_ELEMENTS), "out has shape ", out,
          "; the limit is ", RAGTILE_MAX_ELEMENTS, " elements");
}

int64_t most_tiles(int64_t groups, int64_t rows, int64_t columns) {
  const Groups any{.count = static_cast<int32_t>(groups), .total_rows = static_cast<int32_t>(rows)};
  return any.most_row_tiles(kTileRows) * ceil_div(columns, kTileColumns);
}

}  // namespace

void require_group_limit(std::string_view owner, int64_t count, std::string_view noun) {
  require(count <= RAGTILE_MAX_GROUPS, owner, " has ", count, " ", noun, "; the limit is ",
          RAGTILE_MAX_GROUPS);
}

void check_gemm_sizes(const Shape& out, int64_t groups) {
  require_group_limit("b", groups, "groups");
  check_output_sizes(out);
  const auto [matrices, rows, columns] = padded(out);
  const int64_t tiles = most_tiles(groups, matrices * rows, columns);
  require(tiles <= kMaxTiles, "out has shape ", out, ", which in ", groups, " groups can take ",
          tiles, " tiles; the limit is ", kMaxTiles);
}

void check_weight_gradient_sizes(const Shape& out) {
  const auto [groups, rows, columns] = padded(out);
  require_group_limit("offs", groups, "groups");
  check_output_sizes(out);
  const int64_t tiles = groups * ceil_div(rows, kTileRows) * ceil_div(columns, kTileColumns);
  require(tiles <= kMaxTiles, "out has shape ", out, ", which takes ", tiles,
          " tiles; the limit is ", kMaxTiles);
}

void check_transposed_sizes(const Shape& x, int64_t groups) {
  require_group_limit("offs", groups, "groups");
  require(padded(x)[1] <= RAGTILE_MAX_COLUMNS - transposed_columns(0, groups), "x has shape ", x,
          "; the limit is ", RAGTILE_MAX_COLUMNS, " rows, less 32 for each group");
}

void check_layer_sizes(const Shape& topk_ids, int64_t experts, int64_t widest) {
  require_group_limit("gate_up", experts, "experts");
  const auto [one, tokens, top_k] = padded(topk_ids);
  require(product_is_within(tokens, top_k, RAGTILE_MAX_ROWS) &&
              product_is_within(tokens * top_k, widest, RAGTILE_MAX_ELEMENTS) &&
              most_tiles(experts, tokens * top_k, widest) <= kMaxTiles,
          "topk_ids has shape ", topk_ids, "; its slots, each a row of ", widest,
          ", pass the limit of ", RAGTILE_MAX_ROWS, " rows, ", RAGTILE_MAX_ELEMENTS,
          " elements or ", kMaxTiles, " tiles");
}

}  // namespace ragtile
