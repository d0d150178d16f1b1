// The two warps that bring the scales of block FP8 operands.
#pragma once

#include "cuda/gemm/sm90/block_fp8/storage.cuh"
#include "cuda/gemm/sm90/previous_output.cuh"

namespace ragtile::gpu::sm90 {

template <class Product>
__device__ __forceinline__ void load_row_scales(const GemmParameters& parameters, int64_t first_row,
                                                int rows, int column, float (&scales)[kWarpRows]) {
  const View& view = parameters.problem.a_scales;
  if (gathers_a<Product>(parameters)) {
    const int32_t* const row_tokens = parameters.row_tokens + first_row;
    // Each token waits in its scale's register, so that all the loads of a kind overlap.
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      if (row < rows) scales[StageScales::index_of(row)] = __int_as_float(row_tokens[row]);
    }
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float& scale = scales[StageScales::index_of(row)];
      const uint32_t index = __float_as_uint(scale) * view.columns + column;  // they are contiguous
      if (row < rows) scale = ptx::ld_global_l2_128b(static_cast<const float*>(view.data) + index);
    }
  } else {
    const float* scale = view.at<float>(0, first_row, column);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row, scale += view.row_stride) {
      if (row < rows) scales[StageScales::index_of(row)] = ptx::ld_global_l2_128b(scale);
    }
  }
}

// For the epilogue, which would otherwise wait for them.
__device__ __forceinline__ void prefetch_channel_scales(const View& scales, int group, int first) {
  constexpr int kEach = formats::Fp8_128x128::kBlockRows / kWarpThreads;
  ptx::prefetch_to_l1(
      scales.at<float>(0, group, min(first + ptx::lane() * kEach, scales.columns - 1)));
}

// TMA cannot start at any row of 4-byte scales, so these warps use plain loads, which
// take any strides. Warp i serves m subtile i and n subtile i. Each lane holds one k block of 16
// rows, so one round of loads covers eight k blocks and reads whole sectors of row-major scales.
template <class Geometry, class Product>
__device__ __forceinline__ void run_scale_loader(const GemmParameters& parameters,
                                                 Storage<Geometry>& storage, int index) {
  constexpr int kBlocksPerRound = kWarpThreads / kWarpsPerConsumer;
  const GemmProblem& problem = parameters.problem;
  const int own_k_block = ptx::lane() % kBlocksPerRound;
  const int first_row = index * kSubtileRows + ptx::lane() / kBlocksPerRound * kWarpRows;
  PipelineState pipeline(storage.pipelines.operand_barriers);
  for_each_tile(storage.pipelines, [&](const Tile& tile) {
    const KRange k_range = Product(problem).k_range(tile.group);
    const int rows = tile.rows_from(first_row, kWarpRows);
    const int weight_row = Product::b_row(problem, tile, index, Geometry::kSubtileColumns);
    const int scale_row = weight_row / formats::Fp8_128x128::kBlockRows;
    const bool has_block_scales = Product::kKGrouped || !parameters.channel_scales.present();
    if (!has_block_scales)
      prefetch_channel_scales(parameters.channel_scales, tile.group, weight_row);
    const bool has_n_subtile = index < tile.n_subtiles && ptx::lane() < kBlocksPerRound;
    for (int round = 0; round < k_range.k_blocks; round += kBlocksPerRound) {
      const int k_blocks = min(k_range.k_blocks - round, kBlocksPerRound);
      alignas(16) float row_scales[kWarpRows] = {};
      float n_subtile_scale = 1;
      if (own_k_block < k_blocks) {
        const int column = k_range.first_k_block + round + own_k_block;
        if (has_n_subtile && has_block_scales) {
          n_subtile_scale = ptx::ld_global_l2_128b(
              problem.b_scales.at<float>(Product::b_matrix(tile.group), scale_row, column));
        }
        load_row_scales<Product>(parameters, int64_t{tile.row} + first_row, rows, column,
                                 row_scales);
      }
#pragma unroll 1
      for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
        pipeline.wait_until_empty();
        __syncwarp();  // a lane left behind could miss a phase
        StageScales& scales = storage.scales[pipeline.stage_index()];
        if (k_block == own_k_block) {
#pragma unroll
          for (int row = 0; row < kWarpRows; row += 4) {
            *reinterpret_cast<float4*>(&scales.rows[first_row + row]) =
                *reinterpret_cast<const float4*>(&row_scales[row]);
          }
          if (has_n_subtile) scales.n_subtiles[index] = n_subtile_scale;
          pipeline.full().arrive();
        }
      }
    }
#pragma unroll 1
    for (int left = PreviousOutput<Geometry, Product>::stages(parameters, k_range); left > 0;
         --left, pipeline.advance()) {
      pipeline.wait_until_empty();
      __syncwarp();
      if (own_k_block == 0) pipeline.full().arrive();
    }
  });
}

}  // namespace ragtile::gpu::sm90
