// The shared memory of the mixed-input kernels.
#pragma once

#include "cuda/gemm/sm90/row_gather.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry>
struct MixedInputStage {
  Box<kSubtileRows> a[Geometry::kRowBoxes * kMSubtiles];
  uint4 b[kNSubtiles][Geometry::kSubtileColumns][Geometry::kWeightRowBytes / sizeof(uint4)];
};

// One weight row's scales for one k block, in BF16.
template <class Format>
struct RowScales {
  static constexpr int kPairs = MixedInputGeometry<Format>::kBlockK / Format::kBlockColumns / 2;
  alignas(kPairs * sizeof(uint32_t)) uint32_t pairs[kPairs];
};

template <class Format>
struct MixedInputStorage {
  using Geometry = MixedInputGeometry<Format>;

  // Scales are written a whole pipeline ahead of their use, so they need twice the stages.
  static constexpr int kScaleStages = 2 * Geometry::kStages;

  MixedInputStage<Geometry> stages[Geometry::kStages];
  RowScales<Format> scales[kScaleStages][kNSubtiles][Geometry::kSubtileColumns];
  int32_t scratch[512];
  Pipelines<Geometry> pipelines;
  RowOffsets row_offsets;

  [[nodiscard]] __device__ RowScales<Format>* scales_at(uint32_t count, int n_subtile) {
    return scales[count % kScaleStages][n_subtile];
  }
};

}  // namespace ragtile::gpu::sm90
