// A tile is the piece of output that one thread block computes at a time. This is how its warps
// divide it, and which copies move its ragged rows. docs/kernel.md has the picture.
#pragma once

#include "formats/arithmetic.hpp"

namespace ragtile::plan {

constexpr int kWarpRows = 16;  // the rows that one warp computes and stores
constexpr int kSlabRows = 64;  // the rows of one wgmma; a panel is its columns
constexpr int kSlabs = 2;
constexpr int kPanels = 2;
constexpr int kTileRows = kSlabs * kSlabRows;
constexpr int kConsumers = 2;  // warpgroups
constexpr int kWarpsPerConsumer = kSlabRows / kWarpRows;

// Rows in shared memory are this long, so that a copy may start at any of them.
constexpr int kSharedRowBytes = 128;

// The shape of a kernel's work. A panel never spans two weight scales.
template <int kPanelWidth, int kStageCount, int kBlockCount>
struct Tiling {
  static constexpr int kPanelColumns = kPanelWidth;
  static constexpr int kTileColumns = kPanels * kPanelWidth;
  static constexpr int kStages = kStageCount;
  static constexpr int kBlocks = kBlockCount;  // that work together, as a cluster
  static constexpr int kSliceDepth = kSharedRowBytes;
  static constexpr int kWeightRowBytes = kSharedRowBytes;  // in a slice
  static constexpr int kRowBoxes = 1;  // side by side, for a slice of the other operand
};

using Paired = Tiling<128, 4, 2>;
using Wide = Tiling<128, 4, 1>;
using Narrow = Tiling<32, 8, 1>;

// BF16 rows take so much of a stage that there is room for only half a shared row of each weight.
template <class Format>
struct Decoding : Wide {
  static constexpr int kWeightRowBytes = kSharedRowBytes / 2;
  static constexpr int kSliceDepth = kWeightRowBytes * Format::Element::kPerByte;
  static constexpr int kRowBoxes = kSliceDepth * 2 / kSharedRowBytes;
};

struct alignas(16) Tile {
  int32_t group;
  int32_t row;
  int32_t column;
  int16_t rows;
  int8_t panels;        // 0 when a block only keeps step with its partner
  bool shares_weights;  // the partner block has the same group and columns

  // The last tile that a block is sent has one of these for its group.
  static constexpr int32_t kDone = -1;
  static constexpr int32_t kBadGroups = -2;

  [[nodiscard]] RAGTILE_SHARED bool is_end() const { return group < 0; }

  // How many of the tile's rows lie in [first, first + span).
  [[nodiscard]] RAGTILE_SHARED int rows_from(int first, int span) const {
    return greater(0, lesser(rows - first, span));
  }
};

// One consumer's part of a tile: one slab, and up to two panels.
struct Share {
  int slab;
  int first_panel;
  int panels;

  // Counted from the tile's first row.
  [[nodiscard]] RAGTILE_SHARED int first_row(int warp) const {
    return slab * kSlabRows + warp * kWarpRows;
  }
};

// Two slabs go one to each consumer. One slab is split by panel, so it costs half and idles nobody.
RAGTILE_SHARED Share share_of(const Tile& tile, int consumer) {
  if (tile.rows > kSlabRows) return {consumer, 0, tile.panels};
  return {0, consumer, consumer < tile.panels ? 1 : 0};
}

// Where one warp's results for one panel go.
struct Destination {
  int group;
  int row;
  int rows;  // 0 to kWarpRows
  int column;

  [[nodiscard]] RAGTILE_SHARED Destination moved_right(int columns) const {
    return {group, row, rows, column + columns};
  }
};

template <class Tiling>
RAGTILE_SHARED Destination destination_of(const Tile& tile, const Share& share, int warp) {
  const int first_row = share.first_row(warp);
  return {tile.group, tile.row + lesser(first_row, int{tile.rows}),
          tile.rows_from(first_row, kWarpRows),
          tile.column + share.first_panel * Tiling::kPanelColumns};
}

// Descriptors for one tensor, one for each power-of-two box height from kLeast to kMost.
template <int kLeast, int kMost>
struct Pool {
  static constexpr int kSize = __builtin_ctz(kMost / kLeast) + 1;

  static RAGTILE_SHARED constexpr int height(int entry) { return kLeast << entry; }
  static RAGTILE_SHARED int tallest_within(int rows) { return floor_log2(rows / kLeast); }
  static RAGTILE_SHARED int shortest_covering(int rows) {
    return rows <= kLeast ? 0 : tallest_within(rows - 1) + 1;
  }
};

// A load may run into the next group: those rows are never used.
using LoadPool = Pool<8, kSlabRows>;
// A store must not, so it needs every height down to one row.
using StorePool = Pool<1, kWarpRows>;

// The two-phase store: one box at row 0 and, unless that covers all, the same box again ending at
// the last row. Where they overlap they write the same values.
struct StorePlan {
  int entry;
  int second_row;  // 0 if there is no second box
};

RAGTILE_SHARED StorePlan plan_store(int rows) {
  const int entry = StorePool::tallest_within(rows);
  return {entry, rows - StorePool::height(entry)};
}

}  // namespace ragtile::plan
