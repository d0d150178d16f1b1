// For a product that is added to an FP32 output. TMA could add, but the L2 does that at
// less than half the speed of memory. So the output's old values follow a tile's k blocks through
// the pipeline, and the consumers add them.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu::sm90 {

// A stage holds a box of all the tile's rows in the place of each n subtile.
template <class Geometry, class Product>
struct PreviousOutput {
  static constexpr int kBoxColumns = kSharedRowBytes / sizeof(float);
  static constexpr int kStageColumns = kNSubtiles * kBoxColumns;
  static constexpr int kStagesPerSubtile = Geometry::kSubtileColumns / kStageColumns;

  static_assert(kNSubtiles * kStagesPerSubtile <= Geometry::kStages,
                "the next tile is asked for before them");

  // The same for both blocks of a pair, whatever their n subtiles.
  static __device__ int stages(const GemmParameters& parameters, const KRange& k_range) {
    const bool loads =
        Product::kKGrouped && parameters.loads_previous_output && k_range.k_blocks > 0;
    return loads ? kNSubtiles * kStagesPerSubtile : 0;
  }

  template <class Stage>
  static __device__ void load(const GemmParameters& parameters, const Tile& tile, int part,
                              Stage& stage, ptx::Mbarrier& full) {
    static_assert(sizeof stage.b[0] == sizeof(Box<kTileRows>));
    if (part >= tile.n_subtiles * kStagesPerSubtile) return full.arrive();
    full.arrive_expect_tx(sizeof stage.b);
#pragma unroll
    for (int box = 0; box < kNSubtiles; ++box) {
      const int column = tile.column + part * kStageColumns + box * kBoxColumns;
      ptx::tma_load(&stage.b[box], parameters.previous_output, {column, tile.row, tile.group},
                    full);
    }
  }

  // Takes one n subtile's stages from the pipeline. `first_row` is the warp's, in the tile.
  template <class Stage>
  static __device__ __forceinline__ void add(ptx::Fragment<Geometry::kSubtileColumns>& accumulator,
                                             int first_row, const Stage* stages,
                                             PipelineState<Geometry::kStages>& pipeline) {
    constexpr int kBoxValues = ptx::Fragment<kBoxColumns>::kSize;
#pragma unroll
    for (int part = 0; part < kStagesPerSubtile; ++part, pipeline.advance()) {
      pipeline.wait_until_full();
#pragma unroll
      for (int box = 0; box < kNSubtiles; ++box) {
        const uint8_t* rows =
            &stages[pipeline.stage_index()].b[box].bytes[first_row * kSharedRowBytes];
        float* const values = &accumulator.values[(part * kNSubtiles + box) * kBoxValues];
        const int lane = ptx::laneid();
#pragma unroll
        for (int i = 0; i < kBoxValues; i += 2) {
          const auto pair = *reinterpret_cast<const float2*>(rows + ptx::offset_of_floats(lane, i));
          values[i] += pair.x;
          values[i + 1] += pair.y;
        }
      }
      ptx::fence_proxy_async();  // or the next load could overtake these reads
      __syncwarp();
      release_stage<Geometry>(pipeline.empty());
    }
  }
};

}  // namespace ragtile::gpu::sm90
