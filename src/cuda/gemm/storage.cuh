// The warps of a block, and the shared memory through which they talk.
#pragma once

#include "cuda/gemm/parameters.hpp"
#include "cuda/gemm/pipeline.cuh"

namespace ragtile::gpu {

// The consumers come first; the last warpgroup holds the three kinds of producer.
constexpr int kConsumerWarps = plan::kConsumers * kWarpgroupWarps;
constexpr int kSchedulerWarp = kConsumerWarps;
constexpr int kOperandWarp = kSchedulerWarp + 1;
constexpr int kFirstScaleWarp = kOperandWarp + 1;
constexpr int kScaleWarps = plan::kSlabs;
constexpr int kScaleLanes = plan::kTileRows / plan::kWarpRows;  // that write to any one stage
constexpr int kWarps = kFirstScaleWarp + kScaleWarps;
constexpr int kGemmThreads = kWarps * kWarpThreads;

constexpr int kTileSlots = 2;

template <int kRows>
struct alignas(8 * plan::kSharedRowBytes) Box {  // the swizzle repeats every 8 rows
  uint8_t bytes[kRows * plan::kSharedRowBytes];
};

// One slice of K.
template <class Tiling>
struct Stage {
  Box<Tiling::kPanelColumns> panels[plan::kPanels];
  Box<plan::kSlabRows> slabs[plan::kSlabs];
};

struct alignas(16) StageScales {
  float rows[plan::kTileRows];
  float panels[plan::kPanels];

  // Among a warp's 16 rows, i and i + 8 belong to the same threads, so they lie side by side.
  static constexpr __device__ int place_of(int row) { return row % 8 * 2 + row / 8; }
};

// One warp's way out: room for a panel of 16-bit results.
template <class Tiling>
struct Staging {
  static constexpr int kBoxes = ceil_div(Tiling::kPanelColumns * 2, plan::kSharedRowBytes);
  Box<plan::kWarpRows> boxes[kBoxes];
};

template <class Tiling>
struct Storage {
  static constexpr int kStages = Tiling::kStages;

  Stage<Tiling> stages[kStages];
  Staging<Tiling> staging[kConsumerWarps];
  alignas(plan::kSharedRowBytes) uint32_t zero_row[plan::kSharedRowBytes / sizeof(uint32_t)];
  StageScales scales[kStages];
  plan::Tile tiles[kTileSlots];
  RingBarriers<kStages> stage_ring;
  RingBarriers<kTileSlots> tile_ring;
  ptx::Barrier tile_wanted;

  // A stage is free once both blocks have finished with it, since either may load into both.
  __device__ void init_barriers() {
    stage_ring.init(1 + kScaleLanes, Tiling::kBlocks * kConsumerWarps);
    tile_ring.init(1, Tiling::kBlocks * (kWarps - 1));
    tile_wanted.init(1);
    ptx::publish_barriers();
  }
};

// Calls `work` with each tile that the scheduler sends to this block, and returns the one that
// ends them. For a whole warp.
template <class Tiling, class Work>
__device__ __forceinline__ plan::Tile for_each_tile(Storage<Tiling>& storage, Work work) {
  for (RingCursor cursor(storage.tile_ring);; cursor.advance()) {
    cursor.wait_until_full();
    const auto words = __builtin_bit_cast(uint4, storage.tiles[cursor.slot()]);
    const uint4 uniform_words = {ptx::uniform(words.x), ptx::uniform(words.y),
                                 ptx::uniform(words.z), ptx::uniform(words.w)};
    const auto tile = __builtin_bit_cast(plan::Tile, uniform_words);
    if (tile.is_end()) return tile;
    __syncwarp();
    if (ptx::lane() == 0) arrive_in<Tiling::kBlocks>(0, cursor.empty());
    work(tile);
  }
}

}  // namespace ragtile::gpu
