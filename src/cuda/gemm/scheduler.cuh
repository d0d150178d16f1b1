// Turns the group sizes into tiles, on the device.
#pragma once

#include "cuda/gemm/rings.cuh"
#include "cuda/ptx/scan.cuh"
#include "plan/schedule.hpp"

namespace ragtile::gpu {

struct Survey {
  bool valid;
  uint32_t row_tiles;
};

// Every worker reads all the groups, so all agree without a word between them.
template <class RowGroups>
__device__ __forceinline__ Survey survey_groups(const plan::Groups& groups,
                                                const RowGroups& output_rows) {
  bool valid = true;
  uint32_t row_tiles = 0;
#pragma unroll 4
  for (int group = ptx::lane(); group < groups.count; group += kWarpThreads) {
    valid &= groups.is_valid(group);
    row_tiles += plan::row_tiles(output_rows, group);
  }
  valid = __all_sync(kAllLanes, valid) != 0;
  return {valid, valid ? __reduce_add_sync(kAllLanes, row_tiles) : 0};
}

struct WarpScan {
  static_assert(plan::kGroupsPerScan == kWarpThreads);

  template <class RowTilesOf>
  __device__ plan::Skipped operator()(RowTilesOf row_tiles_of, uint32_t limit) const {
    const uint32_t own = row_tiles_of(ptx::lane());
    const uint32_t all = __reduce_add_sync(kAllLanes, own);
    if (all <= limit) return {kWarpThreads, all};
    const uint32_t running = running_sum(own);
    const int skipped = __popc(__ballot_sync(kAllLanes, running <= limit));
    return {skipped, __shfl_sync(kAllLanes, running - own, skipped)};
  }
};

// A worker's first ticket is its own number; the rest come from the counter. Each ticket is
// followed by one draw, so the last draw wraps the counter to zero for the next launch.
__device__ __forceinline__ uint32_t draw_ticket(uint32_t* counter, uint32_t previous,
                                                uint32_t tickets, uint32_t workers) {
  if (tickets <= workers) return tickets;
  uint32_t drawn = 0;
  if (ptx::lane() == 0) drawn = atomicInc(counter, tickets - 1);
  // Tickets fall only if two copies of one graph run at once; even then, stay in bounds.
  return greater(workers + ptx::uniform(drawn), previous + 1);
}

// Runs in the first block of a worker. Lane i works out the tile of block i and sends it there.
template <class Roles, class Tiling = typename Roles::Tiling>
__device__ __forceinline__ void run_scheduler(const typename Roles::Parameters& parameters,
                                              Rings<Tiling>& rings) {
  using Product = typename Roles::Product;
  const auto& output_rows = Product::output_rows(parameters.problem);
  const auto [valid, row_tiles] = survey_groups(parameters.problem.groups, output_rows);
  const uint32_t workers = gridDim.x / Tiling::kBlocks;
  const int block = ptx::lane() % Tiling::kBlocks;
  // A single worker is never idle, so the schedule halves no tile for it.
  plan::Schedule<Tiling, std::decay_t<decltype(output_rows)>> schedule(
      output_rows, row_tiles, parameters.problem.b.rows, Product::kPanelsStandAlone ? workers : 1);
  RingCursor cursor(rings.tile_ring);
  const auto send = [&](const plan::Tile& tile) {
    cursor.wait_until_empty();
    __syncwarp();  // a lane left behind could miss a phase
    plan::Tile& slot = rings.tiles[cursor.slot()];
    if (ptx::lane() < Tiling::kBlocks) {
      if constexpr (Tiling::kBlocks == 1) {
        slot = tile;
        cursor.full().arrive();
      } else {
        cursor.full().send_to_block(block, &slot, __builtin_bit_cast(uint4, tile));
      }
    }
    cursor.advance();
  };

  uint32_t wanted_parity = 0;
  for (uint32_t ticket = blockIdx.x / Tiling::kBlocks; ticket < schedule.tickets();
       ticket = draw_ticket(parameters.ticket_counter, ticket, schedule.tickets(), workers)) {
    const plan::Tile tile = schedule.tile(ticket, block, WarpScan{});
    if (ptx::uniform(int{tile.panels}) == 0) continue;
    send(tile);
    Roles::announce(parameters, tile);
    // Drawing late gives the last tiles to the workers that are really free.
    rings.tile_wanted.wait(wanted_parity);
    wanted_parity ^= 1;
  }
  send({valid ? plan::Tile::kDone : plan::Tile::kBadGroups});
}

// Between two kernels the memory bus would idle for microseconds. So while the previous one ends,
// a spare warp guesses this block's first tile and asks the L2 for its weights. That kernel may
// still be writing the groups; then the guess is wrong, which costs a prefetch and nothing else.
template <class Product, class Tiling, class Scratch>
__device__ __forceinline__ void prefetch_first_weights(const GemmParameters& parameters,
                                                       Rings<Tiling>& rings, Scratch& scratch) {
  plan::Groups guess = parameters.problem.groups;
  if (guess.count > sizeof scratch / sizeof(int32_t) || parameters.problem.b.empty()) return;
  if (guess.kind != plan::Groups::Kind::kWhole) {
    // One reading serves throughout, and it bypasses the L1, which must not keep stale numbers.
    auto* const snapshot = reinterpret_cast<int32_t*>(&scratch);
#pragma unroll 4
    for (int group = ptx::lane(); group < guess.count; group += kWarpThreads) {
      snapshot[group] = __ldcv(&guess.numbers[group * guess.stride]);
    }
    __syncwarp();
    guess.numbers = snapshot;
    guess.stride = 1;
  }
  plan::Schedule<Tiling> schedule(guess, survey_groups(guess, guess).row_tiles,
                                  parameters.problem.b.rows,
                                  Product::kPanelsStandAlone ? gridDim.x / Tiling::kBlocks : 1);
  if (blockIdx.x / Tiling::kBlocks >= schedule.tickets()) return;
  const plan::Tile tile =
      schedule.tile(blockIdx.x / Tiling::kBlocks, blockIdx.x % Tiling::kBlocks, WarpScan{});
  if (rings.tile_ring.full[0].has_passed(0)) return;  // too late: the real loads have begun

  constexpr int kLines = 512;  // about what the bus can move in that time, over all blocks
  const plan::View& weights = parameters.problem.b;
  const int lines_per_row = kLines / Tiling::kPanelColumns / greater(int{tile.panels}, 1);
  const int rows = lesser(tile.panels * Tiling::kPanelColumns, weights.rows - tile.column);
  const int column = ptx::lane() % lines_per_row * plan::kSliceDepth;
#pragma unroll 1
  for (int row = ptx::lane() / lines_per_row; row < rows && column < weights.columns;
       row += kWarpThreads / lines_per_row) {
    const int first = Product::b_row(parameters.problem, tile, row / Tiling::kPanelColumns,
                                     Tiling::kPanelColumns);
    ptx::prefetch_to_l2(
        weights.at<uint8_t>(tile.group, first + row % Tiling::kPanelColumns, column));
  }
}

}  // namespace ragtile::gpu
