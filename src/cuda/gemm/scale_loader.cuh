// The two warps that bring the scales of block FP8 operands.
#pragma once

#include "cuda/gemm/previous_sums.cuh"
#include "cuda/gemm/storage.cuh"

namespace ragtile::gpu {

// The copy engine cannot start at any row of 4-byte scales, so these warps use plain loads, which
// take any strides. Warp i serves slab i and panel i. Each lane holds one slice of 16 rows, so one
// round of loads covers eight slices and reads whole sectors of row-major scales.
template <class Tiling, class Product>
__device__ __forceinline__ void run_scale_loader(const GemmParameters& parameters,
                                                 Storage<Tiling>& storage, int index) {
  constexpr int kSlicesPerRound = kWarpThreads / plan::kWarpsPerConsumer;
  const plan::GemmProblem& problem = parameters.problem;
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
        __syncwarp();  // a lane left behind could miss a phase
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
      }
    }
#pragma unroll 1
    for (int left = PreviousSums<Tiling, Product>::stages(parameters, depth); left > 0;
         --left, cursor.advance()) {
      cursor.wait_until_empty();
      __syncwarp();
      if (own_slice == 0) cursor.full().arrive();
    }
  });
}

}  // namespace ragtile::gpu
