// Finds the chunks of schedule/streaming.hpp from the expert ids. Every block does so for itself,
// which is quicker than waiting for a sort.
#pragma once

#include "cuda/common/scan.cuh"
#include "cuda/gemm/row_list.hpp"
#include "schedule/streaming.hpp"

namespace ragtile::gpu::streaming {

struct Chunk {
  int32_t matrix;  // of its expert
  RowList rows;
};

// Lives in shared memory. Chunks are numbered by expert, and hold that expert's slots in order.
template <int kChunkRows, int kWarps>
class ChunkTable {
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kExpertsEach = StreamingGemm::kMostExperts / kThreads;
  static_assert(kExpertsEach == 4 && StreamingGemm::kMostExperts == kWarpThreads * kWarpThreads);

 public:
  // For the whole block. A __syncthreads must come between this and `build`.
  __device__ __forceinline__ void clear() { own_counts() = {}; }

  // For the whole block. Returns the number of chunks.
  __device__ __forceinline__ uint32_t build(const StreamingGemm& problem) {
    if (problem.is_dense()) return ceil_div(problem.out.rows, kChunkRows);
#pragma unroll 1
    for (int slot = static_cast<int>(threadIdx.x); slot < problem.out.rows; slot += kThreads) {
      const int32_t expert = problem.ids.expert_at(slot);
      experts_[slot] = static_cast<int16_t>(expert);
      if (expert != kNoExpert) {
        // There is no 16-bit atomic add.
        atomicAdd(reinterpret_cast<uint32_t*>(chunk_ends_) + expert / 2, 1U << expert % 2 * 16);
      }
      if (blockIdx.x == 0 && problem.slot_rows != nullptr) {
        problem.slot_rows[slot] = expert == kNoExpert ? kNoExpert : slot;
      }
    }
    __syncthreads();
    return count_chunks();
  }

  // For a whole warp. The chunk's row numbers are its slots, divided by `slots_per_row`.
  __device__ __forceinline__ Chunk find(const StreamingGemm& problem, uint32_t chunk, int warp,
                                        uint32_t slots_per_row) {
    int32_t* const numbers = row_numbers_[warp];
    __syncwarp();
    Chunk found{0, {numbers, 0}};
    if (!problem.is_dense()) {
      const int32_t expert = expert_of(chunk);
      const uint32_t earlier = expert > 0 ? chunk_ends_[expert - 1] : 0;
      found.rows.count =
          list_slots(problem.out.rows, expert, (chunk - earlier) * kChunkRows, numbers);
      found.matrix = problem.matrix_of(expert);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kChunkRows; i += kWarpThreads) {
        if (slots_per_row > 1 && i + ptx::lane() < found.rows.count)
          numbers[i + ptx::lane()] /= slots_per_row;
      }
    } else {
      found.rows.count =
          min(problem.out.rows - static_cast<int32_t>(chunk) * kChunkRows, kChunkRows);
      for (int i = ptx::lane(); i < kChunkRows; i += kWarpThreads)
        numbers[i] = chunk * kChunkRows + i;
    }
    __syncwarp();
    return found;
  }

  // For each warp, in place of `build`, where the block's only chunk is one slot. Returns whether
  // that has an expert. `wait` is called as late as can be, and returns once the ids may be read.
  __device__ __forceinline__ bool build_alone(const StreamingGemm& problem, int32_t slot, int warp,
                                              uint32_t slots_per_row, auto wait) {
    if (ptx::lane() == 0) row_numbers_[warp][0] = slot / slots_per_row;
    int64_t offset = problem.ids.offset_of(slot);
    ptx::keep_in_register(offset);
    wait();
    const int32_t expert = problem.ids.expert_at_offset(offset);
    if (ptx::lane() == 0 && expert != kNoExpert) lone_matrices_[warp] = problem.matrix_of(expert);
    if (threadIdx.x == 0 && problem.slot_rows != nullptr)
      problem.slot_rows[slot] = expert == kNoExpert ? kNoExpert : slot;
    return __any_sync(kAllLanes, expert != kNoExpert);
  }

  __device__ __forceinline__ Chunk find_alone(int warp) {
    __syncwarp();
    return {lone_matrices_[warp], {row_numbers_[warp], 1}};
  }

 private:
  __device__ ushort4& own_counts() { return reinterpret_cast<ushort4*>(chunk_ends_)[threadIdx.x]; }

  // Replaces each expert's number of slots by the number of chunks up to its last.
  __device__ __forceinline__ uint32_t count_chunks() {
    const ushort4 counts = own_counts();
    const auto chunks = [](uint32_t slots) { return (slots + kChunkRows - 1) / kChunkRows; };
    const uint32_t x = chunks(counts.x);
    const uint32_t y = x + chunks(counts.y);
    const uint32_t z = y + chunks(counts.z);
    const uint32_t w = z + chunks(counts.w);
    const uint32_t in_warp = warp_inclusive_sum(w);
    const uint32_t warp = threadIdx.x / kWarpThreads;
    if (ptx::lane() == kWarpThreads - 1) warp_totals_[warp] = in_warp;
    __syncthreads();
    const uint32_t total = ptx::lane() < kWarps ? warp_totals_[ptx::lane()] : 0;
    const uint32_t before =
        __reduce_add_sync(kAllLanes, ptx::lane() < warp ? total : 0) + in_warp - w;
    own_counts() = make_ushort4(before + x, before + y, before + z, before + w);
    __syncthreads();
    return __reduce_add_sync(kAllLanes, total);
  }

  [[nodiscard]] __device__ __forceinline__ int32_t expert_of(uint32_t chunk) const {
    const auto ended = [&](int expert) {
      return __popc(__ballot_sync(kAllLanes, chunk_ends_[expert] <= chunk));
    };
    const int first = ended(ptx::lane() * kWarpThreads + kWarpThreads - 1) * kWarpThreads;
    return first + ended(first + ptx::lane());
  }

  // Lists the expert's slots, but for the first `skipped`, and returns how many it listed.
  __device__ __forceinline__ int list_slots(int slots, int32_t expert, int skipped,
                                            int32_t* list) const {
    int listed = -skipped;
#pragma unroll 1
    for (int first = 0; first < slots && listed < kChunkRows; first += kWarpThreads) {
      const int slot = first + ptx::lane();
      const bool chose = slot < slots && experts_[slot] == expert;
      const uint32_t lanes = __ballot_sync(kAllLanes, chose);
      const uint32_t index = listed + __popc(lanes & ((1U << ptx::lane()) - 1));
      if (chose && index < kChunkRows) list[index] = slot;
      listed += __popc(lanes);
    }
    return min(listed, kChunkRows);
  }

  alignas(ushort4) uint16_t chunk_ends_[StreamingGemm::kMostExperts];
  int16_t experts_[StreamingGemm::kMostSlots];
  union {
    uint32_t warp_totals_[kWarps];
    int32_t lone_matrices_[kWarps];
  };
  int32_t row_numbers_[kWarps][kChunkRows];
};

}  // namespace ragtile::gpu::streaming
