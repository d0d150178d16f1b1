// A tile is the piece of output that one thread block computes at a time. This file says how its
// warps divide it. docs/internals.md has the design.
#pragma once

#include "core/math.hpp"

namespace ragtile {

// A tile is 2 x 2 subtiles, which two consumer warpgroups compute.
constexpr int kMSubtiles = 2;
constexpr int kNSubtiles = 2;
constexpr int kConsumers = 2;
constexpr int kWarpsPerConsumer = 4;

// A subtile is what one warpgroup multiplies at a time. The blocks of a cluster take their tiles
// together.
template <int kSubtileM, int kSubtileN, int kBlocks>
struct TileGeometry {
  static constexpr int kSubtileRows = kSubtileM;
  static constexpr int kSubtileColumns = kSubtileN;
  static constexpr int kWarpRows = kSubtileM / kWarpsPerConsumer;
  static constexpr int kTileRows = kMSubtiles * kSubtileM;
  static constexpr int kTileColumns = kNSubtiles * kSubtileN;
  static constexpr int kClusterBlocks = kBlocks;
};

struct alignas(16) Tile {
  int32_t group;  // or the matrix that stands for it; see Groups::matrices
  int32_t row;
  int32_t column;
  int16_t rows;
  int8_t n_subtiles;  // 0 for a block that has no work, but must follow its cluster's pipeline
  bool multicast;     // the cluster's blocks have the same weights, and load them once

  // The last tile that a block is sent has one of these for its group.
  static constexpr int32_t kDone = -1;
  static constexpr int32_t kBadGroups = -2;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool is_end() const { return group < 0; }

  // How many of the tile's rows lie in [first, first + span).
  [[nodiscard]] RAGTILE_HOST_DEVICE int rows_from(int first, int span) const {
    return max(0, min(rows - first, span));
  }
};

// One consumer's part of a tile: one m subtile, and up to two n subtiles.
struct WarpgroupWork {
  int m_subtile;
  int first_n_subtile;
  int n_subtiles;

  // Counted from the tile's first row.
  template <class Geometry>
  [[nodiscard]] RAGTILE_HOST_DEVICE int first_row(int warp) const {
    return m_subtile * Geometry::kSubtileRows + warp * Geometry::kWarpRows;
  }
};

// Each consumer takes one m subtile. A tile that has only one is split along N instead, so that it
// takes half the time and both consumers work.
template <class Geometry>
RAGTILE_HOST_DEVICE WarpgroupWork warpgroup_work(const Tile& tile, int consumer) {
  if (tile.rows > Geometry::kSubtileRows) return {consumer, 0, tile.n_subtiles};
  return {0, consumer, consumer < tile.n_subtiles ? 1 : 0};
}

// Where one warp's results for one n subtile go.
struct Destination {
  int group;
  int row;
  int rows;  // from 0 to the geometry's kWarpRows
  int column;

  [[nodiscard]] RAGTILE_HOST_DEVICE Destination moved_right(int columns) const {
    return {group, row, rows, column + columns};
  }
};

template <class Geometry>
RAGTILE_HOST_DEVICE Destination destination_of(const Tile& tile, const WarpgroupWork& work,
                                               int warp) {
  const int first_row = work.first_row<Geometry>(warp);
  return {tile.group, tile.row + min(first_row, int{tile.rows}),
          tile.rows_from(first_row, Geometry::kWarpRows),
          tile.column + work.first_n_subtile * Geometry::kSubtileColumns};
}

}  // namespace ragtile
