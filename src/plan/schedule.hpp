// The order of tiles. A worker is a cluster of one or two thread blocks. It draws tickets in rising
// order, and a ticket names one tile for each of its blocks. There is no table: a ticket is turned
// into tiles by walking the groups.
#pragma once

#include "plan/groups.hpp"
#include "plan/tile.hpp"

namespace ragtile::plan {

constexpr int64_t kMaxTiles = int64_t{1} << 30;

// Workers that run together cover about this many row tiles by as many columns, to share the L2.
constexpr uint32_t kBandRowTiles = 16;

template <class RowGroups>
RAGTILE_SHARED uint32_t row_tiles(const RowGroups& groups, int32_t group) {
  const auto [begin, end] = groups.rows(group);
  return ceil_div(static_cast<uint32_t>(end) - static_cast<uint32_t>(begin), kTileRows);
}

// The most that any valid group sizes can give.
template <class Tiling>
int64_t most_tiles(const Groups& groups, int32_t columns) {
  const int64_t filled = lesser(groups.count, groups.total_rows);
  return (filled + (groups.total_rows - filled) / kTileRows) *
         ceil_div(columns, Tiling::kTileColumns);
}

template <class Tiling>
int64_t most_tiles(const Matrices& matrices, int32_t columns) {
  return int64_t{matrices.count} * row_tiles(matrices, 0) * ceil_div(columns, Tiling::kTileColumns);
}

// How many of the next kGroupsPerScan groups lie wholly before a row tile, and their row tiles.
constexpr int kGroupsPerScan = 32;
struct Skipped {
  int32_t groups;
  uint32_t row_tiles;
};

// A unit is one row tile's turn in one strip of kBlocks column tiles. Units go group by group, in
// bands of row tiles, rows fastest. Each is one ticket, but the last few are two, a panel each: as
// many as there are workers that the last wave would leave idle.
template <class Tiling, class RowGroups = Groups>
class Schedule {
  static constexpr int kBlocks = Tiling::kBlocks;
  static constexpr int kPanelColumns = Tiling::kPanelColumns;
  static constexpr int kTileColumns = Tiling::kTileColumns;

 public:
  RAGTILE_SHARED Schedule(const RowGroups& groups, uint32_t total_row_tiles, int32_t columns,
                          uint32_t workers)
      : groups_(groups), columns_(columns), strips_(ceil_div(columns, kBlocks * kTileColumns)) {
    const uint32_t units = total_row_tiles * strips_;
    const uint32_t last_wave = units % workers;
    const uint32_t halved = lesser(last_wave, workers - last_wave);
    whole_units_ = units - halved;
    tickets_ = units + halved;
  }

  [[nodiscard]] RAGTILE_SHARED uint32_t tickets() const { return tickets_; }

  // Tickets must not decrease. `scan(row_tiles_of, limit)` skips groups while their running total
  // of row tiles stays within `limit`; the device gives each of a warp's lanes one group.
  // If the tile of block 0 has no panels, no block's has.
  template <class Scan>
  RAGTILE_SHARED Tile tile(uint32_t ticket, int block, Scan scan) {
    const bool halved = ticket >= whole_units_;
    const uint32_t unit = halved ? whole_units_ + (ticket - whole_units_) / kPanels : ticket;
    seek(unit / strips_, scan);
    Tile tile = unit_tile(unit - row_tiles_before_ * strips_, block);
    if (halved) tile.column += static_cast<int>((ticket - whole_units_) % kPanels) * kPanelColumns;
    const int panels_left = ceil_div(greater(columns_ - tile.column, 0), kPanelColumns);
    tile.panels = static_cast<int8_t>(lesser(panels_left, halved ? 1 : kPanels));
    return tile;
  }

 private:
  template <class Scan>
  RAGTILE_SHARED void seek(uint32_t row_tile, Scan scan) {
    const auto row_tiles_of = [this](int ahead) {
      return group_ + ahead < groups_.count ? row_tiles(groups_, group_ + ahead) : 0;
    };
    Skipped skipped{};
    do {
      skipped = scan(row_tiles_of, row_tile - row_tiles_before_);
      group_ += skipped.groups;
      row_tiles_before_ += skipped.row_tiles;
    } while (skipped.groups == kGroupsPerScan);
  }

  [[nodiscard]] RAGTILE_SHARED Tile unit_tile(uint32_t unit_in_group, int block) const {
    const RowRange rows = groups_.rows(group_);
    const uint32_t band_start = unit_in_group / (kBandRowTiles * strips_) * kBandRowTiles;
    const uint32_t band_height = lesser(row_tiles(groups_, group_) - band_start, kBandRowTiles);
    const uint32_t unit_in_band = unit_in_group - band_start * strips_;
    const auto turn = static_cast<int>(band_start + unit_in_band % band_height);
    const auto strip = static_cast<int>(unit_in_band / band_height);

    // Two blocks would take the same rows in neighbouring columns. Where two row tiles are about
    // equally tall, their 2 x 2 square is dealt the other way, and the blocks load the weights
    // once. A group of just those two is bound by its weights, so it shares however uneven they
    // are.
    const int pair = turn - turn % kBlocks;
    const int second_rows = rows.size() - pair * kTileRows - kTileRows;
    const bool shares = kBlocks == 2 && second_rows > (pair == 0 ? 0 : kSlabRows);
    const int row = rows.begin + (shares ? pair + block : turn) * kTileRows;
    const int column = (strip * kBlocks + (shares ? turn - pair : block)) * kTileColumns;
    const auto height = static_cast<int16_t>(lesser(rows.end - row, kTileRows));
    return {group_, row, column, height, kPanels, shares};
  }

  const RowGroups& groups_;
  int32_t columns_;
  uint32_t strips_;
  uint32_t whole_units_;
  uint32_t tickets_;
  int32_t group_ = 0;
  uint32_t row_tiles_before_ = 0;
};

}  // namespace ragtile::plan
