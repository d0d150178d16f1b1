// Hopper's tile geometries, and how the host chooses among them without seeing the group sizes.
#pragma once

#include "core/view.hpp"
#include "formats/fp8_1x128.hpp"
#include "schedule/store_plan.hpp"
#include "schedule/tile_order.hpp"

namespace ragtile::gpu::sm90 {

constexpr int kSubtileRows = 64;  // the M of a wgmma
constexpr int kTileRows = kMSubtiles * kSubtileRows;
constexpr int kWarpRows = kSubtileRows / kWarpsPerConsumer;

// Rows in shared memory have this length, which is TMA's alignment, so a box may start at any row.
constexpr int kSharedRowBytes = 128;

// Of an SM's shared memory, the system takes 1 KB for each block.
constexpr RAGTILE_HOST_DEVICE int most_shared_bytes(int blocks_per_sm) {
  return (228 / blocks_per_sm - 1) * 1024;
}

// Adds the shape of a pipeline stage, which holds one k block. An n subtile never spans two scales
// of block FP8 weights.
template <int kSubtileN, int kStageCount, int kBlocks>
struct StagedGeometry : TileGeometry<kSubtileRows, kSubtileN, kBlocks> {
  static constexpr int kStages = kStageCount;
  static constexpr int kBlockK = kSharedRowBytes;
  static constexpr int kWeightRowBytes = kSharedRowBytes;  // in one k block
  static constexpr int kRowBoxes = 1;  // the boxes that one k block of `a` is wide
};

using Paired = StagedGeometry<128, 4, 2>;
using Wide = StagedGeometry<128, 4, 1>;
using Narrow = StagedGeometry<32, 8, 1>;

// With plain weights, the same bytes hold half as many elements.
template <class Base>
struct PlainGeometry : Base {
  static constexpr int kBlockK = kSharedRowBytes / sizeof(formats::BFloat16);
};

// BF16 rows take so much of a stage that only 64 bytes of each weight row fit beside them.
template <class Rows, class Format>
struct MixedInputGeometry : Wide {
  static constexpr int kWeightRowBytes = kSharedRowBytes / 2;
  static constexpr int kBlockK = kWeightRowBytes * Format::Element::kPerByte;
  static constexpr int kRowBoxes = kBlockK * 2 / kSharedRowBytes;
};

template <class Rows, class Format>
  requires(!std::same_as<Rows, formats::BFloat16>)
struct MixedInputGeometry<Rows, Format> : Wide {
  static constexpr int kWeightRowBytes = kBlockK / Format::Element::kPerByte;
};

// A load may run into the next group, since those rows are never used.
using LoadPool = DescriptorPool<8, kSubtileRows>;
// A store must not, so it needs every height down to one row.
using StorePool = DescriptorPool<1, kWarpRows>;

// A cluster of two loads less and reads memory in a better order, but is slower to start.
template <class RowGroups, class Launch>
void choose_wide_or_paired(const RowGroups& groups, int columns, int sms, Launch launch) {
  const bool pairs = most_tiles<Wide>(groups, columns) > sms && sms >= Paired::kClusterBlocks &&
                     columns > Paired::kTileColumns;
  pairs ? launch(Paired{}) : launch(Wide{});
}

// With few tiles a block is bound by latency, so time grows with the number of waves. A narrow tile
// is quicker than a wide one. With one m subtile it takes about half as long, so two waves still
// pay.
template <class Launch>
void choose_geometry(const Groups& groups, int columns, int sms, Launch launch) {
  const int waves = groups.total_rows <= kSubtileRows ? 2 : 1;
  if (most_tiles<Narrow>(groups, columns) <= waves * sms) return launch(Narrow{});
  choose_wide_or_paired(groups, columns, sms, launch);
}

// TMA needs aligned rows, and an n subtile that is at least one box wide.
inline bool can_store_by_tma(const View& out, int subtile_columns) {
  return has_whole_vectors(out) && subtile_columns * size_of(out.dtype) >= kSharedRowBytes;
}

}  // namespace ragtile::gpu::sm90
