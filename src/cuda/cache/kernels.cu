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
// The blocks after those place the biases. Each takes this many columns of one expert's.
constexpr int kBiasesEach = 8;
constexpr int kBiasColumns = kBiasesEach * kFetchThreads;

class BlockTeam {
 public:
  static __device__ bool is_leader() { return threadIdx.x == 0; }
  static __device__ void synchronize() { __syncthreads(); }
  static __device__ void set(int32_t& flag) { atomicOr(&flag, 1); }

  static __device__ __forceinline__ void for_each(int32_t count, auto visit) {
#pragma unroll 4
    for (uint32_t index = threadIdx.x; index < count; index += blockDim.x)
      visit(static_cast<int32_t>(index));
  }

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

// It reads them while the look-up runs, which has waited for all earlier kernels.
__device__ __forceinline__ void place_biases(const Fetch& op, uint32_t block) {
  const uint32_t expert = block % op.experts_with_biases();
  const uint32_t first = block / op.experts_with_biases() * kBiasColumns + threadIdx.x;
  const auto for_each_column = [&](int bias, auto visit) {
#pragma unroll
    for (int i = 0; i < kBiasesEach; ++i) {
      const uint32_t column = first + i * kFetchThreads;
      if (column < op.biases[bias].columns) visit(i, column);
    }
  };
  float values[2][kBiasesEach] = {};
#pragma unroll
  for (int bias = 0; bias < 2; ++bias) {
    visit_float(op.biases[bias].dtype, [&]<class Number>(Number) {
      for_each_column(bias, [&](int i, uint32_t column) {
        values[bias][i] = load<true>(op.biases[bias].at<Number>(0, expert, column)).value();
      });
    });
  }
  ptx::griddepcontrol_wait();
  const int32_t slot = op.slots[expert];
  if (slot == kNoSlot) return;
#pragma unroll
  for (int bias = 0; bias < 2; ++bias) {
    for_each_column(bias, [&](int i, uint32_t column) {
      *op.slot_biases[bias].at<float>(0, slot, column) = values[bias][i];
    });
  }
}

__global__ void __launch_bounds__(kFetchThreads, 2) fetch_kernel(const __grid_constant__ Fetch op) {
  if (blockIdx.x >= kFetchBlocks) return place_biases(op, blockIdx.x - kFetchBlocks);
  ptx::griddepcontrol_wait();
  const int32_t count = op.transfers->count;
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
  const int32_t columns = max(op.biases[0].columns, op.biases[1].columns);
  const int blocks = kFetchBlocks + op.experts_with_biases() * ceil_div(columns, kBiasColumns);
  launch(DeviceScope(queue), fetch_kernel, {dim3(blocks), kFetchThreads}, op);
}

void run(const Unlock& op, Queue queue) {
  launch(DeviceScope(queue), unlock_kernel, {dim3(1), 1}, op);
}

}  // namespace ragtile::gpu
