// The expert cache's kernels. None needs the host to look at a result, so they replay in a graph.
#include "cuda/backend.hpp"
#include "cuda/ptx/threads.cuh"
#include "cuda/runtime/launch.hpp"
#include "ops/cache/policy.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kLookUpThreads = kMostCachedExperts;
// The link is full with far fewer bytes in flight. The other SMs are left to a layer that runs
// beside a prefetch.
constexpr int kFetchBlocks = 32;
constexpr int kFetchThreads = 512;
constexpr int kLoadsInFlight = 4;

__device__ __forceinline__ void for_each_in_block(int32_t count, auto visit) {
#pragma unroll 4
  for (uint32_t index = threadIdx.x; index < count; index += blockDim.x)
    visit(static_cast<int32_t>(index));
}

class BlockTeam {
 public:
  static __device__ bool is_leader() { return threadIdx.x == 0; }
  static __device__ void synchronize() { __syncthreads(); }
  static __device__ void set(int32_t& flag) { atomicOr(&flag, 1); }
  static __device__ void for_each(int32_t count, auto visit) { for_each_in_block(count, visit); }

  static __device__ int32_t count(int32_t count, auto holds) {
    return __syncthreads_count(threadIdx.x < count && holds(static_cast<int32_t>(threadIdx.x)));
  }

  __device__ uint64_t least(uint64_t own) {
    static_assert(kLookUpThreads == kWarpThreads * kWarpThreads);
    // A warp may start the next round while another still reads this one's.
    __shared__ uint64_t of_warps[2][kWarpThreads];
    parity_ ^= 1;
    const uint64_t in_warp = least_in_warp(own);
    if (ptx::lane() == 0) of_warps[parity_][threadIdx.x / kWarpThreads] = in_warp;
    __syncthreads();
    return least_in_warp(of_warps[parity_][ptx::lane()]);
  }

 private:
  static __device__ uint64_t least_in_warp(uint64_t own) {
    const auto own_high = static_cast<uint32_t>(own >> 32);
    const uint32_t high = __reduce_min_sync(kAllLanes, own_high);
    const uint32_t low = own_high == high ? static_cast<uint32_t>(own) : UINT32_MAX;
    return uint64_t{high} << 32 | __reduce_min_sync(kAllLanes, low);
  }

  int parity_ = 0;
};

// The host orders eager calls, but not replays of graphs on different streams. A holder that cannot
// go on, such as one whose launch failed, ends in an error after about a minute and not in a hang.
__device__ __forceinline__ void lock(CacheState& state) {
  constexpr uint32_t kPauseNanoseconds = 250;
  constexpr uint32_t kMostTries = 1U << 26;
  if (threadIdx.x == 0) {
    for (uint32_t tries = 0; atomicExch(&state.is_locked, 1) != 0; ++tries) {
      if (tries == kMostTries) __trap();
      __nanosleep(kPauseNanoseconds);
    }
    __threadfence();
  }
  __syncthreads();
}

// The next kernel starts only once the lock is held, so a waiting call takes just this block's
// room.
__global__ void __launch_bounds__(kLookUpThreads, 1)
    look_up_kernel(const __grid_constant__ LookUp op) {
  __shared__ LookUpScratch scratch;
  if (op.kind == LookUp::Kind::kPrefetch) {
    ptx::griddepcontrol_wait();
  } else {
    lock(*op.state);
  }
  BlockTeam team;
  CachePolicy policy(op, scratch, team);
  policy.find_resident();
  ptx::griddepcontrol_wait();
  policy.place_used();
}

__device__ __forceinline__ void copy_record(const uint4* from, uint4* to, int64_t count) {
  constexpr int kEachBlock = kFetchThreads * kLoadsInFlight;
  for (int64_t first = blockIdx.x * kEachBlock + threadIdx.x; first < count;
       first += kFetchBlocks * kEachBlock) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kFetchThreads < count) loaded[i] = __ldcg(from + first + i * kFetchThreads);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kFetchThreads < count) to[first + i * kFetchThreads] = loaded[i];
    }
  }
}

__global__ void __launch_bounds__(kFetchThreads, 1) fetch_kernel(const __grid_constant__ Fetch op) {
  ptx::griddepcontrol_wait();
  const int32_t count = op.transfers->count;
  for (uint32_t expert = blockIdx.x; expert < op.experts_with_biases(); expert += kFetchBlocks) {
    place_biases(op, static_cast<int32_t>(expert),
                 [](int32_t columns, auto visit) { for_each_in_block(columns, visit); });
  }
  for (int32_t i = 0; i < count; ++i) {
    const auto [expert, slot] = op.transfers->each[i];
    copy_record(reinterpret_cast<const uint4*>(op.records + expert * op.record_bytes),
                reinterpret_cast<uint4*>(op.pool + slot * op.slot_bytes),
                op.record_bytes / int64_t{sizeof(uint4)});
  }
}

__global__ void unlock_kernel(Unlock op) {
  ptx::griddepcontrol_wait();
  atomicExch(&op.state->is_locked, 0);
}

}  // namespace

void run(const LookUp& op, Queue queue) {
  launch(DeviceScope(queue), look_up_kernel, {dim3(1), kLookUpThreads}, op);
}

void run(const Fetch& op, Queue queue) {
  launch(DeviceScope(queue), fetch_kernel, {dim3(kFetchBlocks), kFetchThreads}, op);
}

void run(const Unlock& op, Queue queue) {
  launch(DeviceScope(queue), unlock_kernel, {dim3(1), 1}, op);
}

}  // namespace ragtile::gpu
