// The shared memory of the kernels whose operands are both block FP8.
#pragma once

#include "cuda/gemm/sm90/row_gather.cuh"
#include "cuda/gemm/sm90/tma_store.cuh"

namespace ragtile::gpu::sm90 {

// One k block of a tile's operands.
template <class Geometry>
struct Stage {
  Box<Geometry::kSubtileColumns> b[kNSubtiles];
  Box<kSubtileRows> a[kMSubtiles];
};

struct alignas(16) StageScales {
  float rows[kTileRows];
  float n_subtiles[kNSubtiles];

  // Among a warp's 16 rows, i and i + 8 belong to the same threads, so they lie side by side.
  static constexpr __device__ int index_of(int row) { return row % 8 * 2 + row / 8; }
};

template <class Geometry>
struct Storage {
  static constexpr int kStages = Geometry::kStages;

  Stage<Geometry> stages[kStages];
  Staging<Geometry> staging[kConsumerWarps];
  alignas(kSharedRowBytes) uint32_t zero_row[kSharedRowBytes / sizeof(uint32_t)];
  StageScales scales[kStages];
  Pipelines<Geometry> pipelines;
  RowOffsets row_offsets;
};

}  // namespace ragtile::gpu::sm90
