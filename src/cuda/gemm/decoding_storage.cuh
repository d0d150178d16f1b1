// The shared memory of the kernel that decodes microscaled weights.
#pragma once

#include "cuda/gemm/rings.cuh"

namespace ragtile::gpu {

template <class Tiling>
struct DecodingStage {
  Box<plan::kSlabRows> slabs[Tiling::kRowBoxes * plan::kSlabs];
  uint4 panels[plan::kPanels][Tiling::kPanelColumns][Tiling::kWeightRowBytes / sizeof(uint4)];
};

// One weight row's scales for one slice, in BF16.
template <class Format>
struct RowScales {
  static constexpr int kPairs = plan::Decoding<Format>::kSliceDepth / Format::kBlockColumns / 2;
  alignas(kPairs * sizeof(uint32_t)) uint32_t pairs[kPairs];
};

template <class Format>
struct DecodingStorage {
  using Tiling = plan::Decoding<Format>;

  // Scales are written a whole lap of the ring ahead, so they need two laps' room.
  static constexpr int kScaleSlots = 2 * Tiling::kStages;

  DecodingStage<Tiling> stages[Tiling::kStages];
  RowScales<Format> scales[kScaleSlots][plan::kPanels][Tiling::kPanelColumns];
  int32_t scratch[512];
  Rings<Tiling> rings;

  [[nodiscard]] __device__ RowScales<Format>* scales_at(uint32_t step, int panel) {
    return scales[step % kScaleSlots][panel];
  }
};

}  // namespace ragtile::gpu
