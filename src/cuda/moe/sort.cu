// A stable counting sort in one launch, with no memory of its own. Each thread block reads all the
// ids and places the slots of a few experts, so blocks never wait for each other. Each of its warps
// takes one stretch of the slots, in order.
#include "cuda/ptx/scan.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kWarps = 32;
constexpr int kLoadsInFlight = 8;

struct Parameters {
  plan::Sort sort;
  int32_t experts_each;  // at most one for each lane
};

constexpr uint32_t kNoSlot = UINT32_MAX;

// Calls `visit(slot, expert)` in all lanes at once; past the stretch's end the slot is kNoSlot.
template <class Id, class Visitor>
__device__ __forceinline__ void walk_stretch(const plan::Sort& sort, int warp, Visitor visit) {
  const uint32_t length = round_up(ceil_div(sort.slots(), kWarps), kWarpThreads);
  const uint32_t end = lesser((warp + 1) * length, sort.slots());
  for (uint32_t first = warp * length; first < end; first += kLoadsInFlight * kWarpThreads) {
    const auto slot_of = [&](int i) { return first + i * kWarpThreads + ptx::lane(); };
    Id ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      ids[i] = static_cast<const Id*>(sort.ids.data)[sort.place_of(lesser(slot_of(i), end - 1))];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const bool inside = slot_of(i) < end;
      visit(inside ? slot_of(i) : kNoSlot, inside ? sort.expert_of(ids[i]) : plan::kNoExpert);
    }
  }
}

template <class Id>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    sort_kernel(const __grid_constant__ Parameters parameters) {
  // For each warp and expert: first a count of slots, then the next free row.
  __shared__ uint32_t table[kWarps][kWarpThreads];
  __shared__ uint32_t earlier_by_warp[kWarps];
  const auto& [sort, experts_each] = parameters;
  const int warp = static_cast<int>(threadIdx.x / kWarpThreads);
  const int32_t first_expert = static_cast<int32_t>(blockIdx.x) * experts_each;
  const auto own_experts = static_cast<uint32_t>(lesser(experts_each, sort.experts - first_expert));
  table[warp][ptx::lane()] = 0;
  __syncwarp();
  ptx::wait_for_previous_kernel();

  uint32_t earlier = 0;
  walk_stretch<Id>(sort, warp, [&](uint32_t, int32_t expert) {
    const uint32_t index = expert - first_expert;
    if (index < own_experts) atomicAdd(&table[warp][index], 1U);
    if (expert != plan::kNoExpert && expert < first_expert) ++earlier;
  });
  earlier = __reduce_add_sync(kAllLanes, earlier);
  if (ptx::lane() == 0) earlier_by_warp[warp] = earlier;
  __syncthreads();

  uint32_t count = 0;
  uint32_t in_later_warps = 0;
  for (int other = 0; other < kWarps; ++other) {
    count += table[other][ptx::lane()];
    if (other >= warp) in_later_warps += table[other][ptx::lane()];
  }
  const uint32_t end =
      __reduce_add_sync(kAllLanes, earlier_by_warp[ptx::lane()]) + running_sum(count);
  if (warp == 0 && ptx::lane() < own_experts) sort.ends[first_expert + ptx::lane()] = end;
  __syncthreads();
  table[warp][ptx::lane()] = end - in_later_warps;
  __syncwarp();

  walk_stretch<Id>(sort, warp, [&](uint32_t slot, int32_t expert) {
    if (blockIdx.x == 0 && slot != kNoSlot && expert == plan::kNoExpert) sort.rows[slot] = expert;
    const uint32_t index = expert - first_expert;
    const bool own = index < own_experts;
    if (!__any_sync(kAllLanes, own)) return;
    const uint32_t peers = __match_any_sync(kAllLanes, own ? index : kNoSlot);
    const int rank = __popc(peers & ((1U << ptx::lane()) - 1));
    if (own) sort.rows[slot] = static_cast<int32_t>(table[warp][index] + rank);
    __syncwarp();
    if (own && rank == 0) table[warp][index] += __popc(peers);
    __syncwarp();
  });
}

}  // namespace

void run(const plan::Sort& sort, Queue queue) {
  const DeviceScope scope(queue);
  const int sms = scope.context().properties.multiProcessorCount;
  const Parameters parameters{sort, lesser(ceil_div(sort.experts, sms), kWarpThreads)};
  const dim3 grid(ceil_div(sort.experts, parameters.experts_each));
  const bool wide = sort.ids.dtype == RAGTILE_DTYPE_INT64;
  launch(scope, wide ? sort_kernel<int64_t> : sort_kernel<int32_t>, {grid, kWarps * kWarpThreads},
         parameters);
}

}  // namespace ragtile::gpu
