// How the stages are filled: one warp brings the operands, and two bring their scales.
#pragma once

#include "cuda/gemm/storage.cuh"

namespace ragtile::gpu {

// The copies that bring one slice of a tile's operands.
template <class Tiling, class Product>
class OperandLoads {
 public:
  __device__ OperandLoads(const GemmParameters& parameters, const plan::Tile& tile, int block)
      : parameters_(parameters), tile_(tile), block_(block) {
    int shared_rows = tile.panels * Tiling::kPanelColumns;
#pragma unroll
    for (int slab = 0; slab < plan::kSlabs; ++slab) {
      const int rows =
          tile.panels > 0 ? tile.rows_from(slab * plan::kSlabRows, plan::kSlabRows) : 0;
      pool_entries_[slab] = rows > 0 ? plan::LoadPool::shortest_covering(rows) : kNoLoad;
      if (rows > 0) shared_rows += plan::LoadPool::height(pool_entries_[slab]);
    }
    bytes_ = shared_rows * plan::kSharedRowBytes;
  }

  __device__ void issue(int first_column, int slice, Stage<Tiling>& stage,
                        ptx::Barrier& full) const {
    const int depth = first_column + slice * plan::kSliceDepth;
    full.arrive_expecting(bytes_);
#pragma unroll
    for (int panel = 0; panel < plan::kPanels; ++panel) {
      if (panel >= tile_.panels) break;
      const ptx::BoxStart start{
          depth, Product::b_row(parameters_.problem, tile_, panel, Tiling::kPanelColumns),
          Product::b_matrix(tile_.group)};
      if (Tiling::kBlocks == 1 || !tile_.shares_weights) {
        ptx::load_box(&stage.panels[panel], parameters_.weights, start, full);
      } else if (panel == block_) {
        ptx::load_box_for_pair(&stage.panels[panel], parameters_.weights, start, full);
      }
    }
#pragma unroll
    for (int slab = 0; slab < plan::kSlabs; ++slab) {
      if (pool_entries_[slab] == kNoLoad) break;
      ptx::load_box(&stage.slabs[slab], parameters_.row_pool[pool_entries_[slab]],
                    {depth, tile_.row + slab * plan::kSlabRows}, full);
    }
  }

 private:
  static constexpr int kNoLoad = -1;

  const GemmParameters& parameters_;
  const plan::Tile& tile_;
  int block_;
  int pool_entries_[plan::kSlabs];
  uint32_t bytes_;
};

// The copy engine cannot start at any row of 4-byte scales, so these warps use plain loads, which
// take any strides. Warp i serves slab i and panel i. Each lane holds one slice of 16 rows, so one
// round of loads covers eight slices and reads whole sectors of row-major scales.
template <class Tiling, class Product>
__device__ __forceinline__ void run_scale_loader(const plan::GemmProblem& problem,
                                                 Storage<Tiling>& storage, int index) {
  constexpr int kSlicesPerRound = kWarpThreads / plan::kWarpsPerConsumer;
  const int own_slice = ptx::lane() % kSlicesPerRound;
  const int first_row = index * plan::kSlabRows + ptx::lane() / kSlicesPerRound * plan::kWarpRows;
  RingCursor cursor(storage.rings.stage_ring);
  for_each_tile(storage.rings, [&](const plan::Tile& tile) {
    const plan::Depth depth = Product(problem).depth(tile.group);
    const int rows = tile.rows_from(first_row, plan::kWarpRows);
    const int scale_row = Product::b_row(problem, tile, index, Tiling::kPanelColumns) /
                          formats::Fp8Squares::kBlockRows;
    const bool has_panel = index < tile.panels && ptx::lane() < kSlicesPerRound;
    for (int round = 0; round < depth.slices; round += kSlicesPerRound) {
      const int slices = lesser(depth.slices - round, kSlicesPerRound);
      alignas(16) float row_scales[plan::kWarpRows] = {};
      float panel_scale = 0;
      if (own_slice < slices) {
        const int column = depth.first_slice + round + own_slice;
        if (has_panel) {
          panel_scale = ptx::load_with_line(
              problem.b_scales.at<float>(Product::b_matrix(tile.group), scale_row, column));
        }
        const float* scale = problem.a_scales.at<float>(0, int64_t{tile.row} + first_row, column);
#pragma unroll
        for (int row = 0; row < plan::kWarpRows; ++row, scale += problem.a_scales.row_stride) {
          if (row < rows) row_scales[StageScales::place_of(row)] = ptx::load_with_line(scale);
        }
      }
#pragma unroll 1
      for (int slice = 0; slice < slices; ++slice, cursor.advance()) {
        cursor.wait_until_empty();
        StageScales& scales = storage.scales[cursor.slot()];
        if (slice == own_slice) {
#pragma unroll
          for (int row = 0; row < plan::kWarpRows; row += 4) {
            *reinterpret_cast<float4*>(&scales.rows[first_row + row]) =
                *reinterpret_cast<const float4*>(&row_scales[row]);
          }
          if (has_panel) scales.panels[index] = panel_scale;
          cursor.full().arrive();
        }
        __syncwarp();  // a lane left behind could miss a phase
      }
    }
  });
}

}  // namespace ragtile::gpu
