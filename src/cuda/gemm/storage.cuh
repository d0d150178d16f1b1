// The shared memory of the kernels whose operands are both block FP8.
#pragma once

#include "cuda/gemm/rings.cuh"

namespace ragtile::gpu {

// One slice of K.
template <class Tiling>
struct Stage {
  Box<Tiling::kPanelColumns> panels[plan::kPanels];
  Box<plan::kSlabRows> slabs[plan::kSlabs];
};

struct alignas(16) StageScales {
  float rows[plan::kTileRows];
  float panels[plan::kPanels];

  // Among a warp's 16 rows, i and i + 8 belong to the same threads, so they lie side by side.
  static constexpr __device__ int place_of(int row) { return row % 8 * 2 + row / 8; }
};

// One warp's way out: room for a panel of 16-bit results.
template <class Tiling>
struct Staging {
  static constexpr int kBoxes = ceil_div(Tiling::kPanelColumns * 2, plan::kSharedRowBytes);
  Box<plan::kWarpRows> boxes[kBoxes];
};

template <class Tiling>
struct Storage {
  static constexpr int kStages = Tiling::kStages;

  Stage<Tiling> stages[kStages];
  Staging<Tiling> staging[kConsumerWarps];
  alignas(plan::kSharedRowBytes) uint32_t zero_row[plan::kSharedRowBytes / sizeof(uint32_t)];
  StageScales scales[kStages];
  Rings<Tiling> rings;
};

}  // namespace ragtile::gpu
