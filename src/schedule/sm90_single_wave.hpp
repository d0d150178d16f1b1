// The tiles of Hopper's single-wave kernel, and how the host chooses among them.
#pragma once

#include <optional>
#include <tuple>

#include "schedule/sm90.hpp"

namespace ragtile::gpu::sm90::single_wave {

template <int kTileRows, int kTileColumns>
struct Geometry {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kConsumers = kRows / kSubtileRows;

  static int64_t tiles(int32_t rows, int32_t columns) {
    return int64_t{ceil_div(rows, kRows)} * ceil_div(columns, kColumns);
  }
};

// A block's time grows with its rows and its columns, so these are in order of that sum.
using Geometries =
    std::tuple<Geometry<64, 16>, Geometry<64, 32>, Geometry<64, 48>, Geometry<64, 64>,
               Geometry<64, 96>, Geometry<64, 128>, Geometry<128, 80>, Geometry<128, 96>,
               Geometry<128, 112>, Geometry<128, 128>>;

// Calls `launch` with the first geometry whose tiles can all run at once, if there is one.
template <class Launch>
bool choose_geometry(int32_t rows, int32_t columns, int sms, Launch launch) {
  return std::apply(
      [&](auto... each) {
        return ((each.tiles(rows, columns) <= sms && (launch(each), true)) || ...);
      },
      Geometries{});
}

// The grouped kernel's last wave takes an n subtile's time however few SMs it fills. If K is long,
// narrower tiles take those columns sooner, even in a launch of their own. Returns the first one.
inline std::optional<int32_t> first_leftover_column(int32_t rows, int32_t columns, int32_t k_blocks,
                                                    int sms) {
  constexpr int kLeastKBlocks = 32;
  constexpr int kWidth = Wide::kSubtileColumns;
  const int64_t row_tiles = ceil_div(rows, kTileRows);
  const int64_t whole_waves = row_tiles * ceil_div(columns, kWidth) / sms;
  const int64_t first = whole_waves * sms / row_tiles * kWidth;
  if (k_blocks < kLeastKBlocks || first == 0 || first >= columns ||
      Geometry<64, 64>::tiles(rows, static_cast<int32_t>(columns - first)) > sms)
    return std::nullopt;
  return static_cast<int32_t>(first);
}

}  // namespace ragtile::gpu::sm90::single_wave
