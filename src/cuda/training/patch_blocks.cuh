// Gives each thread block some patches of one band.
#pragma once

#include "cuda/common/grid.cuh"
#include "ops/both_ways.hpp"

namespace ragtile::gpu {

constexpr int kPatchSide = kBlockK;
constexpr int kPatchWarps = kPatchThreads / kWarpThreads;

// A launch bound's blocks for each SM. Other GPUs need more registers, so the compiler chooses.
constexpr int on_hopper([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ == 900
  return blocks;
#else
  return 1;
#endif
}

__device__ __forceinline__ int own_warp() {
  return ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
}

struct WarpSearch {
  static constexpr int kWays = kWarpThreads;

  template <class Test>
  __device__ int last(Test test) const {
    return floor_log2(__ballot_sync(kAllLanes, test(ptx::lane())));
  }
};

// Each block takes kEach neighbouring patches. The blocks go along the rows, or with kDown along
// the columns.
template <int kEach = 1, bool kDown = false>
class PatchBlocks {
 public:
  explicit PatchBlocks(const Patches& patches)
      : grid_(patches.matrices, kDown ? ceil_div(patches.across(), kEach) : patches.bands(),
              kDown ? patches.bands() : ceil_div(patches.across(), kEach)) {}

  [[nodiscard]] LaunchShape shape(size_t shared_bytes) const {
    LaunchShape shape = grid_.shape();
    shape.shared_bytes = shared_bytes;
    return shape;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_patch() const {
    return grid_.thread().has_patch;
  }

  [[nodiscard]] __device__ __forceinline__ Patch first(const Patches& patches) const {
    const ThreadCoordinate thread = grid_.thread();
    const Band band = patches.band(kDown ? thread.patch_column : thread.patch_row, WarpSearch{});
    // In uniform registers, since the others are all needed.
    return {
        static_cast<int32_t>(thread.matrix),
        {band.k_block, ptx::uniform(band.row), ptx::uniform(band.rows), ptx::uniform(band.column),
         ptx::uniform(band.columns)},
        static_cast<int32_t>(kDown ? thread.patch_row : thread.patch_column) * kEach * kPatchSide};
  }

 private:
  PatchGrid<kPatchThreads> grid_;
};

}  // namespace ragtile::gpu
