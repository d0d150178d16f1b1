// The warps of a block, and the two pipelines between them: one of tiles, and one of operands.
#pragma once

#include "cuda/gemm/sm90/parameters.hpp"
#include "cuda/gemm/sm90/pipeline.cuh"

namespace ragtile::gpu::sm90 {

// The consumers come first; the last warpgroup holds the three kinds of producer.
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kSchedulerWarp = kConsumerWarps;
constexpr int kTmaWarp = kSchedulerWarp + 1;
constexpr int kFirstScaleWarp = kTmaWarp + 1;
constexpr int kScaleWarps = kMSubtiles;
constexpr int kWarps = kFirstScaleWarp + kScaleWarps;
constexpr int kGemmThreads = kWarps * kWarpThreads;

constexpr int kTileStages = 2;

template <int kRows>
struct alignas(8 * kSharedRowBytes) Box {  // the swizzle repeats every 8 rows
  uint8_t bytes[kRows * kSharedRowBytes];
};

template <class Geometry>
struct Pipelines {
  Tile tiles[kTileStages];
  PipelineBarriers<Geometry::kStages> operand_barriers;
  PipelineBarriers<kTileStages> tile_barriers;
  ptx::Mbarrier tile_wanted;

  // A stage is free once both blocks have finished with it, since either may load into both.
  __device__ void init(int arrivals_beside_tma) {
    operand_barriers.init(1 + arrivals_beside_tma,
                          Geometry::kClusterBlocks * kConsumerWarps * kWarpArrivals);
    tile_barriers.init(1, Geometry::kClusterBlocks * (kWarps - 1) * kWarpArrivals);
    tile_wanted.init(1);
    ptx::fence_mbarrier_init();
  }
};

// Weights that are read once should not push all else out of the L2. But if a box ends within a
// cache line, the next stage needs the rest of it.
inline ptx::EvictionPolicy policy_for(const View& weights) {
  return weights.row_stride % kSharedRowBytes == 0 ? ptx::EvictionPolicy::kFirst
                                                   : ptx::EvictionPolicy::kNormal;
}

// If the caller keeps SMs free, our next kernel must not launch early and wait on them.
__device__ __forceinline__ void wait_for_previous_kernel(const GemmParameters& parameters) {
  ptx::griddepcontrol_wait(parameters.problem.max_sms == 0);
}

// Calls `work` with each tile that the scheduler sends to this block, and returns the one that
// ends them. For a whole warp.
template <class Geometry, class Work>
__device__ __forceinline__ Tile for_each_tile(Pipelines<Geometry>& pipelines, Work work) {
  for (PipelineState pipeline(pipelines.tile_barriers);; pipeline.advance()) {
    pipeline.wait_until_full();
    const auto words = __builtin_bit_cast(uint4, pipelines.tiles[pipeline.stage_index()]);
    const uint4 uniform_words = {ptx::uniform(words.x), ptx::uniform(words.y),
                                 ptx::uniform(words.z), ptx::uniform(words.w)};
    const auto tile = __builtin_bit_cast(Tile, uniform_words);
    if (tile.is_end()) return tile;
    __syncwarp();
    if (ptx::lane() < kWarpArrivals) arrive_in<Geometry::kClusterBlocks>(0, pipeline.empty());
    work(tile);
  }
}

// One lane arrives for the warp, so a __syncwarp must follow the warp's last read of the stage.
template <class Geometry>
__device__ __forceinline__ void release_stage(ptx::Mbarrier& empty) {
  constexpr int kArrivals = Geometry::kClusterBlocks * kWarpArrivals;
#pragma unroll
  for (int first = 0; first < kArrivals; first += kWarpThreads) {
    const int arrival = first + ptx::lane();
    if (arrival < kArrivals) arrive_in<Geometry::kClusterBlocks>(arrival / kWarpArrivals, empty);
  }
}

// Passes stages that hold nothing for this consumer.
template <class Geometry>
__device__ __forceinline__ void skip_stages(PipelineState<Geometry::kStages>& pipeline,
                                            int k_blocks) {
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    pipeline.wait_until_full();
    __syncwarp();
    release_stage<Geometry>(pipeline.empty());
    pipeline.advance();
  }
}

}  // namespace ragtile::gpu::sm90
