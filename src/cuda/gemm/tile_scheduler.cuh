// What a warp needs to follow schedule/tile_order.hpp on the device. No set-up kernel runs first.
#pragma once

#include "cuda/common/scan.cuh"
#include "schedule/tile_order.hpp"

namespace ragtile::gpu {

struct GroupSummary {
  bool valid;
  uint32_t row_tiles;
};

// Every cluster reads all the groups, so all agree without communicating.
template <class Geometry, class RowGroups>
__device__ __forceinline__ GroupSummary summarize_groups(const Groups& groups,
                                                         const RowGroups& output_rows) {
  bool valid = true;
  uint32_t total = 0;
#pragma unroll 4
  for (int group = ptx::lane(); group < groups.count; group += kWarpThreads) {
    valid &= groups.is_valid(group);
    total += row_tiles<Geometry>(output_rows, group);
  }
  valid = __all_sync(kAllLanes, valid) != 0;
  return {valid, valid ? __reduce_add_sync(kAllLanes, total) : 0};
}

// The scan that TileOrder::tile asks for, with one group in each lane.
struct WarpScan {
  static_assert(kGroupsPerScan == kWarpThreads);

  template <class RowTilesOf>
  __device__ Skipped operator()(RowTilesOf row_tiles_of, uint32_t limit) const {
    const uint32_t own = row_tiles_of(ptx::lane());
    const uint32_t all = __reduce_add_sync(kAllLanes, own);
    if (all <= limit) return {kWarpThreads, all};
    const uint32_t running = warp_inclusive_sum(own);
    const int skipped = __popc(__ballot_sync(kAllLanes, running <= limit));
    return {skipped, __shfl_sync(kAllLanes, running - own, skipped)};
  }
};

// A cluster's first work index is its own number, and the rest come from the counter. Each work
// index is followed by one fetch, so the last fetch wraps the counter to zero for the next launch.
__device__ __forceinline__ uint32_t fetch_work_index(uint32_t* counter, uint32_t previous,
                                                     uint32_t work_count, uint32_t clusters) {
  if (work_count <= clusters) return work_count;
  uint32_t fetched = 0;
  if (ptx::lane() == 0) fetched = atomicInc(counter, work_count - 1);
  // Indices decrease only if two copies of one graph run at once. Even then, stay in bounds.
  return max(clusters + ptx::uniform(fetched), previous + 1);
}

}  // namespace ragtile::gpu
