// The warps of a block, and the two rings through which they talk: one of tiles, one of stages.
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
constexpr int kWarps = kFirstScaleWarp + kScaleWarps;
constexpr int kGemmThreads = kWarps * kWarpThreads;

constexpr int kTileSlots = 2;

template <int kRows>
struct alignas(8 * plan::kSharedRowBytes) Box {  // the swizzle repeats every 8 rows
  uint8_t bytes[kRows * plan::kSharedRowBytes];
};

template <class Tiling>
struct Rings {
  plan::Tile tiles[kTileSlots];
  RingBarriers<Tiling::kStages> stage_ring;
  RingBarriers<kTileSlots> tile_ring;
  ptx::Barrier tile_wanted;

  // A stage is free once both blocks have finished with it, since either may load into both.
  __device__ void init(int scale_arrivals) {
    stage_ring.init(1 + scale_arrivals, Tiling::kBlocks * kConsumerWarps);
    tile_ring.init(1, Tiling::kBlocks * (kWarps - 1));
    tile_wanted.init(1);
    ptx::publish_barriers();
  }
};

// Calls `work` with each tile that the scheduler sends to this block, and returns the one that
// ends them. For a whole warp.
template <class Tiling, class Work>
__device__ __forceinline__ plan::Tile for_each_tile(Rings<Tiling>& rings, Work work) {
  for (RingCursor cursor(rings.tile_ring);; cursor.advance()) {
    cursor.wait_until_full();
    const auto words = __builtin_bit_cast(uint4, rings.tiles[cursor.slot()]);
    const uint4 uniform_words = {ptx::uniform(words.x), ptx::uniform(words.y),
                                 ptx::uniform(words.z), ptx::uniform(words.w)};
    const auto tile = __builtin_bit_cast(plan::Tile, uniform_words);
    if (tile.is_end()) return tile;
    __syncwarp();
    if (ptx::lane() == 0) arrive_in<Tiling::kBlocks>(0, cursor.empty());
    work(tile);
  }
}

// One lane speaks for all, so the warp must have met since it last read the stage.
template <class Tiling>
__device__ __forceinline__ void release_stage(ptx::Barrier& empty) {
  if (ptx::lane() < Tiling::kBlocks) arrive_in<Tiling::kBlocks>(ptx::lane(), empty);
}

// Passes stages that hold nothing for this consumer.
template <class Tiling>
__device__ __forceinline__ void keep_step(RingCursor<Tiling::kStages>& cursor, int slices) {
#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    cursor.wait_until_full();
    __syncwarp();
    release_stage<Tiling>(cursor.empty());
    cursor.advance();
  }
}

}  // namespace ragtile::gpu
