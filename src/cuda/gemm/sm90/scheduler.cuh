// The scheduler warp, which turns the group sizes into tiles and sends them to the other warps.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"
#include "cuda/gemm/tile_scheduler.cuh"

namespace ragtile::gpu::sm90 {

// Runs in the first block of a cluster. Lane i computes the tile of block i and sends it there.
template <class Roles, class Geometry = typename Roles::Geometry>
__device__ __forceinline__ void run_scheduler(const typename Roles::Parameters& parameters,
                                              Pipelines<Geometry>& pipelines) {
  using Product = typename Roles::Product;
  // A dense product's first tile depends on nothing in memory.
  if (parameters.problem.groups.kind != Groups::Kind::kWhole) wait_for_previous_kernel(parameters);
  const auto& output_rows = Product::output_rows(parameters.problem);
  const auto [valid, row_tiles] =
      summarize_groups<Geometry>(parameters.problem.groups, output_rows);
  const uint32_t clusters = gridDim.x / Geometry::kClusterBlocks;
  const int block = ptx::lane() % Geometry::kClusterBlocks;
  auto order = tile_order_for<Geometry, Product>(output_rows, row_tiles, parameters.problem.b.rows,
                                                 clusters);
  PipelineState pipeline(pipelines.tile_barriers);
  const auto send = [&](const Tile& tile) {
    pipeline.wait_until_empty();
    __syncwarp();  // a lane left behind could miss a phase
    Tile& destination = pipelines.tiles[pipeline.stage_index()];
    if (ptx::lane() < Geometry::kClusterBlocks) {
      if constexpr (Geometry::kClusterBlocks == 1) {
        destination = tile;
        pipeline.full().arrive();
      } else {
        pipeline.full().st_async(block, &destination, __builtin_bit_cast(uint4, tile));
      }
    }
    pipeline.advance();
  };

  const auto after = [&](uint32_t work_index) {
    wait_for_previous_kernel(parameters);  // which may share the counter
    return fetch_work_index(parameters.work_counter, work_index, order.work_count(), clusters);
  };

  uint32_t wanted_parity = 0;
  for (uint32_t work_index = blockIdx.x / Geometry::kClusterBlocks; work_index < order.work_count();
       work_index = after(work_index)) {
    const Tile tile = order.tile(work_index, block, WarpScan{});
    if (ptx::uniform(int{tile.n_subtiles}) == 0) continue;
    send(tile);
    Roles::prefetch_for_tile(parameters, tile);
    // Fetching late gives the last tiles to the clusters that are really free.
    pipelines.tile_wanted.wait(wanted_parity);
    wanted_parity ^= 1;
  }
  send({valid ? Tile::kDone : Tile::kBadGroups});
}

// Between two kernels the memory bus would idle for microseconds. So while the previous one ends,
// a spare warp guesses this block's first tile and asks the L2 for its weights. That kernel may
// still be writing the groups; then the guess is wrong, which costs a prefetch and nothing else.
template <class Product, class Geometry, class Scratch>
__device__ __forceinline__ void prefetch_first_weights(const GemmParameters& parameters,
                                                       Pipelines<Geometry>& pipelines,
                                                       Scratch& scratch) {
  Groups guess = parameters.problem.groups;
  if (guess.count > sizeof scratch / sizeof(int32_t) || parameters.problem.b.empty()) return;
  if (guess.matrices != nullptr) return;  // An expert cache may still be choosing them.
  if (guess.kind != Groups::Kind::kWhole) {
    // One snapshot keeps the guess consistent. It bypasses the L1, which must not keep stale
    // values.
    auto* const snapshot = reinterpret_cast<int32_t*>(&scratch);
#pragma unroll 4
    for (int group = ptx::lane(); group < guess.count; group += kWarpThreads) {
      snapshot[group] = __ldcv(&guess.numbers[group * guess.stride]);
    }
    __syncwarp();
    guess.numbers = snapshot;
    guess.stride = 1;
  }
  auto order = tile_order_for<Geometry, Product>(
      guess, summarize_groups<Geometry>(guess, guess).row_tiles, parameters.problem.b.rows,
      gridDim.x / Geometry::kClusterBlocks);
  if (blockIdx.x / Geometry::kClusterBlocks >= order.work_count()) return;
  const Tile tile = order.tile(blockIdx.x / Geometry::kClusterBlocks,
                               blockIdx.x % Geometry::kClusterBlocks, WarpScan{});
  // Once the groups have been read, the real loads have begun.
  if (guess.kind != Groups::Kind::kWhole && pipelines.tile_barriers.full[0].test_wait(0)) return;

  constexpr int kLines = 512;  // about what the bus can move in that time, over all blocks
  const View& weights = parameters.problem.b;
  const int lines_per_row = kLines / Geometry::kSubtileColumns / max(int{tile.n_subtiles}, 1);
  const int rows = min(tile.n_subtiles * Geometry::kSubtileColumns, weights.rows - tile.column);
  const int column = ptx::lane() % lines_per_row * kBlockK;
#pragma unroll 1
  for (int row = ptx::lane() / lines_per_row; row < rows && column < weights.columns;
       row += kWarpThreads / lines_per_row) {
    const int first = Product::b_row(parameters.problem, tile, row / Geometry::kSubtileColumns,
                                     Geometry::kSubtileColumns);
    const uint32_t stored =
        stored_b_row<Product>(parameters, first + row % Geometry::kSubtileColumns);
    ptx::prefetch_to_l2(weights.at<uint8_t>(tile.group, stored, column));
  }
}

}  // namespace ragtile::gpu::sm90
