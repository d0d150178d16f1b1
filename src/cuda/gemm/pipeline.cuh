// A ring of slots in shared memory that some warps fill and others empty.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/threads.cuh"

namespace ragtile::gpu {

template <int kSlots>
struct RingBarriers {
  ptx::Barrier full[kSlots];
  ptx::Barrier empty[kSlots];

  __device__ void init(int fillers, int emptiers) {
    for (ptx::Barrier& barrier : full) barrier.init(fillers);
    for (ptx::Barrier& barrier : empty) barrier.init(emptiers);
  }
};

// One warp's place in a ring.
template <int kSlots>
class RingCursor {
  static_assert((kSlots & (kSlots - 1)) == 0, "the step count must be free to wrap");

 public:
  __device__ explicit RingCursor(RingBarriers<kSlots>& barriers) : barriers_(barriers) {}

  [[nodiscard]] __device__ uint32_t step() const { return step_; }
  [[nodiscard]] __device__ uint32_t slot() const { return step_ % kSlots; }
  [[nodiscard]] __device__ ptx::Barrier& full() const { return barriers_.full[slot()]; }
  [[nodiscard]] __device__ ptx::Barrier& empty() const { return barriers_.empty[slot()]; }

  [[nodiscard]] __device__ bool is_full() const { return full().has_passed(lap()); }
  __device__ void wait_until_full() const { full().wait(lap()); }
  __device__ void wait_until_empty() const { empty().wait(lap() ^ 1); }  // no wait on the first lap
  __device__ void advance() { ++step_; }
  __device__ void make_uniform() { step_ = ptx::uniform(step_); }

 private:
  [[nodiscard]] __device__ uint32_t lap() const { return step_ / kSlots % 2; }

  RingBarriers<kSlots>& barriers_;
  uint32_t step_ = 0;
};

// Arrives at a barrier in one of a worker's blocks.
template <int kBlocks>
__device__ __forceinline__ void arrive_in(int block, ptx::Barrier& barrier) {
  if constexpr (kBlocks == 1) {
    barrier.arrive();
  } else {
    barrier.arrive_in_block(block);
  }
}

}  // namespace ragtile::gpu
