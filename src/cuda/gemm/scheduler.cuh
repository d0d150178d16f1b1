// Turns the group sizes into tiles, on the device.
#pragma once

#include "cuda/gemm/storage.cuh"
#include "plan/schedule.hpp"

namespace ragtile::gpu {

struct Survey {
  bool valid;
  uint32_t row_tiles;
};

// Every block reads all the groups, so all agree without a word between them. Synchronizes the block.
__device__ __forceinline__ Survey survey_groups(const plan::Groups& groups, Storage& storage) {
  bool valid = true;
  uint32_t row_tiles = 0;
  for (int group = static_cast<int>(threadIdx.x); group < groups.count; group += kGemmThreads) {
    valid &= groups.is_valid(group);
    row_tiles += plan::row_tiles(groups, group);
  }
  row_tiles = __reduce_add_sync(kAllLanes, row_tiles);
  if (ptx::lane() == 0) storage.row_tiles_by_warp[threadIdx.x / kWarpThreads] = row_tiles;
  valid = __syncthreads_and(valid) != 0;
  row_tiles = ptx::lane() < kWarps ? storage.row_tiles_by_warp[ptx::lane()] : 0;
  return {valid, valid ? __reduce_add_sync(kAllLanes, row_tiles) : 0};
}

struct WarpScan {
  static_assert(plan::kGroupsPerScan == kWarpThreads);

  template <class RowTilesOf>
  __device__ plan::Skipped operator()(RowTilesOf row_tiles_of, uint32_t limit) const {
    const uint32_t own = row_tiles_of(ptx::lane());
    const uint32_t all = __reduce_add_sync(kAllLanes, own);
    if (all <= limit) return {kWarpThreads, all};
    uint32_t running = own;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, running, distance);
      if (ptx::lane() >= distance) running += earlier;
    }
    const int skipped = __popc(__ballot_sync(kAllLanes, running <= limit));
    return {skipped, __shfl_sync(kAllLanes, running - own, skipped)};
  }
};

// A worker's first ticket is its own number; the rest come from the counter. Each ticket is followed
// by one draw, so the last draw wraps the counter to zero for the next launch.
__device__ __forceinline__ uint32_t draw_ticket(uint32_t* counter, uint32_t tickets,
                                                uint32_t workers) {
  if (tickets <= workers) return tickets;
  uint32_t drawn = 0;
  if (ptx::lane() == 0) drawn = atomicInc(counter, tickets - 1);
  return workers + ptx::uniform(drawn);
}

// Runs in the first block of a worker. Lane i works out the tile of block i and sends it there.
template <int kBlocks>
__device__ __forceinline__ void run_scheduler(const GemmParameters& parameters, Storage& storage,
                                              uint32_t row_tiles) {
  const uint32_t workers = gridDim.x / kBlocks;
  const int block = ptx::lane() % kBlocks;
  plan::Schedule<kBlocks> schedule(parameters.problem.groups, row_tiles,
                                   parameters.problem.out.columns, workers);
  RingCursor cursor(storage.tile_ring);
  const auto send = [&](const plan::Tile& tile) {
    cursor.wait_until_empty();
    plan::Tile& slot = storage.tiles[cursor.slot()];
    if (ptx::lane() < kBlocks) {
      if constexpr (kBlocks == 1) {
        slot = tile;
        cursor.full().arrive();
      } else {
        cursor.full().send_to_block(block, &slot, __builtin_bit_cast(uint4, tile));
      }
    }
    cursor.advance();
  };

  uint32_t wanted_parity = 0;
  for (uint32_t ticket = blockIdx.x / kBlocks; ticket < schedule.tickets();
       ticket = draw_ticket(parameters.ticket_counter, schedule.tickets(), workers)) {
    const plan::Tile tile = schedule.tile(ticket, block, WarpScan{});
    if (ptx::uniform(int{tile.panels}) == 0) continue;
    send(tile);
    // Drawing late gives the last tiles to the workers that are really free.
    storage.tile_wanted.wait(wanted_parity);
    wanted_parity ^= 1;
  }
  send(plan::Tile::end());
}

}  // namespace ragtile::gpu
