// A pipeline is a ring of stages in shared memory, which producers fill and consumers release.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/threads.cuh"

namespace ragtile::gpu::sm90 {

// After a __syncwarp, one lane arrives at a barrier for its warp. If the warp is converged, the
// compiler emits nothing for that, so racecheck sees a race. In its build, every lane arrives.
#ifdef RAGTILE_RACECHECK
constexpr int kWarpArrivals = kWarpThreads;
#else
constexpr int kWarpArrivals = 1;
#endif

template <int kStages>
struct PipelineBarriers {
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  __device__ void init(int producer_arrivals, int consumer_arrivals) {
    for (ptx::Mbarrier& barrier : full) barrier.init(producer_arrivals);
    for (ptx::Mbarrier& barrier : empty) barrier.init(consumer_arrivals);
  }
};

// One warp's position in a pipeline.
template <int kStages>
class PipelineState {
 public:
  __device__ explicit PipelineState(PipelineBarriers<kStages>& barriers) : barriers_(barriers) {}

  [[nodiscard]] __device__ uint32_t count() const { return count_; }
  [[nodiscard]] __device__ uint32_t stage_index() const { return count_ % kStages; }
  [[nodiscard]] __device__ ptx::Mbarrier& full() const { return barriers_.full[stage_index()]; }
  [[nodiscard]] __device__ ptx::Mbarrier& empty() const { return barriers_.empty[stage_index()]; }

  [[nodiscard]] __device__ bool is_full() const { return full().test_wait(phase()); }
  __device__ void wait_until_full() const { full().wait(phase()); }
  __device__ void wait_until_empty() const { empty().wait(phase() ^ 1); }  // free at first

  // The count may wrap by itself only if both phases divide its range.
  __device__ void advance(uint32_t stages = 1) {
    count_ += stages;
    if constexpr ((kStages & (kStages - 1)) != 0) count_ -= count_ >= 2 * kStages ? 2 * kStages : 0;
  }

  __device__ void make_uniform() { count_ = ptx::uniform(count_); }

 private:
  [[nodiscard]] __device__ uint32_t phase() const { return count_ / kStages % 2; }

  PipelineBarriers<kStages>& barriers_;
  uint32_t count_ = 0;
};

// Arrives at a barrier in one of a cluster's blocks.
template <int kClusterBlocks>
__device__ __forceinline__ void arrive_in(int block, ptx::Mbarrier& barrier) {
  if constexpr (kClusterBlocks == 1) {
    barrier.arrive();
  } else {
    barrier.arrive_cluster(block);
  }
}

}  // namespace ragtile::gpu::sm90
