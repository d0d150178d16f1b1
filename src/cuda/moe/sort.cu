// A stable counting sort in one launch, with no memory of its own. A cluster reads all the ids and
// places the slots of some experts, so clusters never wait for each other. Each of its warps takes
// one range of the slots, in order. On GPUs other than Hopper, a cluster is a single block.
#include "cuda/common/scan.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kMostBlocks = 8;  // in a cluster
constexpr int kLoadsInFlight = 4;

// Bin 0 counts the experts of all earlier clusters, and each other bin is one expert.
constexpr uint32_t kBins = 256;
constexpr int kExpertsEach = kBins - 1;
constexpr uint32_t kNoSlot = UINT32_MAX;

// Calls `visit(slot, bin)` in all lanes at once. Past the range's end the slot is kNoSlot; a slot
// with no expert has bin kNoExpert, and one of a later cluster has some other bin past the last.
template <class Id, class Visitor>
__device__ __forceinline__ void walk_range(const Sort& sort, Visitor visit) {
  const uint32_t range = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  const uint32_t length = round_up(ceil_div(sort.ids.slots(), gridDim.x * kWarps), kWarpThreads);
  const uint32_t end = min((range + 1) * length, sort.ids.slots());
  const int32_t first_expert = static_cast<int32_t>(blockIdx.y) * kExpertsEach;
  for (uint32_t first = range * length; first < end; first += kLoadsInFlight * kWarpThreads) {
    const auto slot_of = [&](int i) { return first + i * kWarpThreads + ptx::lane(); };
    Id ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      ids[i] =
          static_cast<const Id*>(sort.ids.view.data)[sort.ids.offset_of(min(slot_of(i), end - 1))];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const bool inside = slot_of(i) < end;
      const int32_t expert = inside ? sort.ids.expert_of(ids[i]) : kNoExpert;
      const int32_t bin = expert == kNoExpert ? expert : max(expert - first_expert + 1, 0);
      visit(inside ? slot_of(i) : kNoSlot, static_cast<uint32_t>(bin));
    }
  }
}

struct alignas(8) WarpBin {
  uint32_t count;  // first of the warp's slots, then of the block's slots before the next one
  uint32_t lanes;  // that hold such a slot now; __match_any_sync would take a turn for each value
};

struct Tables {
  WarpBin by_warp[kWarps][kBins];
  uint32_t in_block[kBins];
  uint32_t in_bins_of_warp[kBins / kWarpThreads];
  uint32_t first_row[kBins];  // of this block's slots
};

#if __CUDA_ARCH__ == 900
__device__ __forceinline__ void synchronize_cluster() { ptx::barrier_cluster_shared(); }
__device__ __forceinline__ uint32_t read_in_block(const uint32_t& word, int block) {
  return ptx::ld_shared_cluster(word, block);
}
#else
__device__ __forceinline__ void synchronize_cluster() { __syncthreads(); }
__device__ __forceinline__ uint32_t read_in_block(const uint32_t& word, int) { return word; }
#endif

// Turns the counts into rows. Thread i takes bin i.
__device__ __forceinline__ void assign_rows(const Sort& sort, Tables& tables) {
  const uint32_t bin = threadIdx.x;
  if (bin < kBins) {
    uint32_t count = 0;
#pragma unroll 8
    for (auto& bins : tables.by_warp) {
      const uint32_t own = bins[bin].count;
      bins[bin].count = count;
      count += own;
    }
    tables.in_block[bin] = count;
  }
  synchronize_cluster();

  uint32_t end = 0;
  uint32_t from_this_block_on = 0;
  if (bin < kBins) {
    uint32_t count = 0;
#pragma unroll
    for (uint32_t block = 0; block < kMostBlocks; ++block) {
      const uint32_t theirs = block < gridDim.x ? read_in_block(tables.in_block[bin], block) : 0;
      count += theirs;
      if (block >= blockIdx.x) from_this_block_on += theirs;
    }
    end = warp_inclusive_sum(count);
    if (ptx::lane() == kWarpThreads - 1) tables.in_bins_of_warp[bin / kWarpThreads] = end;
  }
  synchronize_cluster();  // also keeps each block until the others have read it

  if (bin < kBins) {
    for (uint32_t warp = 0; warp < bin / kWarpThreads; ++warp) end += tables.in_bins_of_warp[warp];
    tables.first_row[bin] = end - from_this_block_on;
    const int32_t expert = static_cast<int32_t>(blockIdx.y * kExpertsEach + bin) - 1;
    if (blockIdx.x == 0 && bin > 0 && expert < sort.ids.experts) sort.ends[expert] = end;
  }
  __syncthreads();
}

template <class Id>
__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sort sort) {
  extern __shared__ uint4 shared[];
  auto& tables = reinterpret_cast<Tables&>(shared[0]);
  WarpBin* const own = tables.by_warp[threadIdx.x / kWarpThreads];
#pragma unroll
  for (uint32_t bin = 0; bin < kBins; bin += kWarpThreads) own[bin + ptx::lane()] = {};
  __syncwarp();
  ptx::griddepcontrol_wait();

  walk_range<Id>(sort, [&](uint32_t, uint32_t bin) {
    if (bin < kBins) atomicAdd(&own[bin].count, 1U);
  });
  __syncthreads();
  assign_rows(sort, tables);

  walk_range<Id>(sort, [&](uint32_t slot, uint32_t bin) {
    const bool has_no_expert = bin == static_cast<uint32_t>(kNoExpert);
    if (blockIdx.y == 0 && slot != kNoSlot && has_no_expert) sort.rows[slot] = kNoExpert;
    const bool places = bin > 0 && bin < kBins;
    if (places) atomicOr(&own[bin].lanes, 1U << ptx::lane());
    __syncwarp();
    const auto [count, lanes] = own[places ? bin : 0];
    const int rank = __popc(lanes & ((1U << ptx::lane()) - 1));
    if (places) {
      const auto row = static_cast<int32_t>(tables.first_row[bin] + count + rank);
      sort.rows[slot] = row;
      if (sort.tokens != nullptr) sort.tokens[row] = sort.ids.token_of(slot);
    }
    __syncwarp();
    if (places && rank == 0) own[bin] = {count + __popc(lanes), 0};
    __syncwarp();
  });
}

}  // namespace

void run(const Sort& sort, Queue queue) {
  const DeviceScope scope(queue);
  const auto kernel =
      sort.ids.view.dtype == RAGTILE_DTYPE_INT64 ? sort_kernel<int64_t> : sort_kernel<int32_t>;
  LaunchShape shape{dim3(kMostBlocks, ceil_div(sort.ids.experts, kExpertsEach)), kThreads,
                    sizeof(Tables)};
  shape.cluster_blocks =
      scope.gemm_kernels() == GemmKernels::kHopper && sort.ids.slots() > kThreads
          ? min(largest_cluster(scope, reinterpret_cast<const void*>(kernel), shape), kMostBlocks)
          : 1;
  shape.grid.x = shape.cluster_blocks;
  launch(scope, kernel, shape, sort);
}

}  // namespace ragtile::gpu
