// Cuts a stack of matrices into patches and gives each to a team of neighbouring threads. Patches
// are numbered along the rows without gaps, so no shape leaves threads idle.
#pragma once

#include "cuda/ptx/threads.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu {

constexpr int kPatchThreads = 256;

struct ThreadCoordinate {
  uint32_t matrix;
  uint32_t patch_row;
  uint32_t patch_column;
  uint32_t member;  // of the team
  bool has_patch;
};

template <int kTeam>
class PatchGrid {
  static_assert(kPatchThreads % kTeam == 0);
  static constexpr int kTeamsPerBlock = kPatchThreads / kTeam;
  static constexpr int kMaxGridHeight = 65535;

 public:
  // Each size is at least 1.
  PatchGrid(int32_t matrices, int32_t patch_rows, int32_t patch_columns)
      : matrices_(matrices),
        patch_rows_(patch_rows),
        patch_columns_(patch_columns),
        inverse_(UINT64_MAX / patch_columns) {}

  [[nodiscard]] LaunchShape shape() const {
    const uint32_t layers = ceil_div(matrices_, kMaxGridHeight);
    const auto blocks = static_cast<uint32_t>(ceil_div(patches(), kTeamsPerBlock));
    return {dim3(blocks, ceil_div(matrices_, static_cast<int>(layers)), layers), kPatchThreads};
  }

  [[nodiscard]] __device__ ThreadCoordinate thread() const {
    const uint32_t matrix = blockIdx.z * gridDim.y + blockIdx.y;
    const uint64_t patch = uint64_t{blockIdx.x} * kTeamsPerBlock + threadIdx.x / kTeam;
    // This is patch / patch_columns_, since the size limits keep their product below 2^64.
    const auto row = static_cast<uint32_t>(__umul64hi(patch + 1, inverse_));
    const uint32_t column = static_cast<uint32_t>(patch) - row * patch_columns_;
    return {matrix, row, column, threadIdx.x % kTeam, matrix < matrices_ && row < patch_rows_};
  }

 private:
  [[nodiscard]] int64_t patches() const { return int64_t{patch_rows_} * patch_columns_; }

  uint32_t matrices_;
  uint32_t patch_rows_;
  uint32_t patch_columns_;
  uint64_t inverse_;
};

// Only about this many blocks can start while the previous kernel is still running. They prefetch
// their input, so that memory stays busy between the two.
constexpr int kEarlyBlocks = 1024;

// The sum of the team's values, in pairs, in every member. The team is at most a warp.
template <int kTeam, class Number>
__device__ __forceinline__ Number team_sum(Number value) {
#pragma unroll
  for (int distance = 1; distance < kTeam; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// The largest of the team's values, in every member.
template <int kTeam>
__device__ __forceinline__ uint32_t team_max(uint32_t value) {
  if constexpr (kTeam <= kWarpThreads) {
#pragma unroll
    for (int distance = 1; distance < kTeam; distance *= 2) {
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  } else {
    static_assert(kTeam == kPatchThreads);
    constexpr int kWarps = kTeam / kWarpThreads;
    __shared__ uint32_t by_warp[kWarps];
    value = __reduce_max_sync(kAllLanes, value);
    if (ptx::lane() == 0) by_warp[threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, by_warp[ptx::lane() % kWarps]);
  }
}

}  // namespace ragtile::gpu
