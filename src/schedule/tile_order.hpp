// The order of tiles. A cluster of one or two thread blocks fetches work indices in rising order,
// and a work index names one tile for each of its blocks. There is no table of tiles: an index is
// turned into tiles by walking the groups.
#pragma once

#include "core/groups.hpp"
#include "schedule/tile.hpp"

namespace ragtile {

// Clusters that run together cover about this many row tiles by as many columns, to share the L2.
constexpr uint32_t kRasterRowTiles = 16;

template <class Geometry, class RowGroups>
RAGTILE_HOST_DEVICE uint32_t row_tiles(const RowGroups& groups, int32_t group) {
  const auto [begin, end] = groups.rows(group);
  return ceil_div(static_cast<uint32_t>(end) - static_cast<uint32_t>(begin), Geometry::kTileRows);
}

// The most tiles that any valid group sizes can give.
template <class Geometry, class RowGroups>
int64_t most_tiles(const RowGroups& groups, int32_t columns) {
  return groups.most_row_tiles(Geometry::kTileRows) * ceil_div(columns, Geometry::kTileColumns);
}

// How many of the next kGroupsPerScan groups lie wholly before a row tile, and their row tiles.
constexpr int kGroupsPerScan = 32;
struct Skipped {
  int32_t groups;
  uint32_t row_tiles;
};

// A cluster tile has one tile for each block of a cluster. Cluster tiles are numbered group by
// group, in rasters of kRasterRowTiles row tiles, rows fastest. Each has one work index. But if the
// last wave would leave clusters idle, that many of its cluster tiles are split along N and have
// two.
template <class Geometry, class RowGroups = Groups>
class TileOrder {
  static constexpr int kClusterBlocks = Geometry::kClusterBlocks;
  static constexpr int kSubtileColumns = Geometry::kSubtileColumns;
  static constexpr int kTileRows = Geometry::kTileRows;
  static constexpr int kTileColumns = Geometry::kTileColumns;

 public:
  RAGTILE_HOST_DEVICE TileOrder(const RowGroups& groups, uint32_t total_row_tiles, int32_t columns,
                                uint32_t clusters)
      : groups_(groups),
        columns_(columns),
        across_(ceil_div(columns, kClusterBlocks * kTileColumns)) {
    const uint32_t cluster_tiles = total_row_tiles * across_;
    const uint32_t last_wave = cluster_tiles % clusters;
    const uint32_t split = min(last_wave, clusters - last_wave);
    unsplit_ = cluster_tiles - split;
    work_count_ = cluster_tiles + split;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t work_count() const { return work_count_; }

  // Work indices must not decrease from call to call. `scan(row_tiles_of, limit)` skips groups
  // while their running total of row tiles stays within `limit`; a GPU gives one group to each
  // lane. If the tile of block 0 has no n subtiles, no block's tile has any.
  template <class Scan>
  RAGTILE_HOST_DEVICE Tile tile(uint32_t work_index, int block, Scan scan) {
    const bool split = work_index >= unsplit_;
    const uint32_t cluster_tile =
        split ? unsplit_ + (work_index - unsplit_) / kNSubtiles : work_index;
    seek(cluster_tile / across_, scan);
    Tile tile = tile_in_group(cluster_tile - row_tiles_before_ * across_, block);
    if (split)
      tile.column += static_cast<int>((work_index - unsplit_) % kNSubtiles) * kSubtileColumns;
    const int subtiles_left = ceil_div(max(columns_ - tile.column, 0), kSubtileColumns);
    tile.n_subtiles = static_cast<int8_t>(min(subtiles_left, split ? 1 : kNSubtiles));
    return tile;
  }

 private:
  template <class Scan>
  RAGTILE_HOST_DEVICE void seek(uint32_t row_tile, Scan scan) {
    const auto row_tiles_of = [this](int ahead) {
      return group_ + ahead < groups_.count ? row_tiles<Geometry>(groups_, group_ + ahead) : 0;
    };
    Skipped skipped{};
    do {
      skipped = scan(row_tiles_of, row_tile - row_tiles_before_);
      group_ += skipped.groups;
      row_tiles_before_ += skipped.row_tiles;
    } while (skipped.groups == kGroupsPerScan);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Tile tile_in_group(uint32_t cluster_tile, int block) const {
    const RowRange rows = groups_.rows(group_);
    const uint32_t raster_start = cluster_tile / (kRasterRowTiles * across_) * kRasterRowTiles;
    const uint32_t raster_height =
        min(row_tiles<Geometry>(groups_, group_) - raster_start, kRasterRowTiles);
    const uint32_t in_raster = cluster_tile - raster_start * across_;
    const auto m = static_cast<int>(raster_start + in_raster % raster_height);
    const auto n = static_cast<int>(in_raster / raster_height);

    // By default two blocks take the same rows in neighbouring columns. Where two row tiles are
    // about equally tall, their 2 x 2 tiles are assigned the other way, so that the blocks have the
    // same columns and can multicast the weights. A group with just two row tiles is bound by
    // loading its weights, so it multicasts however uneven they are.
    const int pair = m - m % kClusterBlocks;
    const int second_rows = rows.size() - pair * kTileRows - kTileRows;
    const bool multicast =
        kClusterBlocks == 2 && second_rows > (pair == 0 ? 0 : Geometry::kSubtileRows);
    const int row = rows.begin + (multicast ? pair + block : m) * kTileRows;
    const int column = (n * kClusterBlocks + (multicast ? m - pair : block)) * kTileColumns;
    const auto height = static_cast<int16_t>(min(rows.end - row, kTileRows));
    return {groups_.matrix_of(group_), row, column, height, kNSubtiles, multicast};
  }

  const RowGroups& groups_;
  int32_t columns_;
  uint32_t across_;  // cluster tiles along N
  uint32_t unsplit_;
  uint32_t work_count_;
  int32_t group_ = 0;
  uint32_t row_tiles_before_ = 0;
};

// A single cluster is never idle, so an order that is made for one splits no tile.
template <class Geometry, class Product, class RowGroups>
RAGTILE_HOST_DEVICE TileOrder<Geometry, RowGroups> tile_order_for(const RowGroups& groups,
                                                                  uint32_t total_row_tiles,
                                                                  int32_t columns,
                                                                  uint32_t clusters) {
  return {groups, total_row_tiles, columns, Product::kSplitsTiles ? clusters : 1};
}

}  // namespace ragtile
