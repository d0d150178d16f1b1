// The shared memory of the kernel that decodes microscaled weights, and the warps that bring their
// scales.
#pragma once

#include "cuda/gemm/decoders.cuh"
#include "cuda/gemm/rings.cuh"

namespace ragtile::gpu {

template <class Format>
struct DecodingStage {
  using Tiling = plan::Decoding<Format>;
  static constexpr int kScales = Tiling::kSliceDepth / Format::kBlockColumns;

  Box<plan::kSlabRows> slabs[Tiling::kRowBoxes * plan::kSlabs];
  uint4 panels[plan::kPanels][Tiling::kPanelColumns][Tiling::kWeightRowBytes / sizeof(uint4)];
  uint32_t scales[plan::kPanels][kScales][Tiling::kPanelColumns];  // as the decoder prepares them

  // A warp writes a few rows of every scale at once, so each scale has its rows in another order.
  static __device__ uint32_t place_of(uint32_t scale, uint32_t row) {
    return row ^ scale * (kWarpThreads / kScales);
  }
};

template <class Format>
struct DecodingStorage {
  DecodingStage<Format> stages[plan::Decoding<Format>::kStages];
  Rings<plan::Decoding<Format>> rings;
};

// One warp serves one panel, and converts each scale once where four consumer lanes would each do
// so. Its lanes lie along K first, so loads of single bytes touch few sectors and take any layout.
template <class Format>
__device__ __forceinline__ void run_microscale_loader(const DecodingParameters& parameters,
                                                      DecodingStorage<Format>& storage, int panel) {
  using Stage = DecodingStage<Format>;
  using Scale = typename Format::Scale;
  constexpr int kPanelColumns = Stage::Tiling::kPanelColumns;
  constexpr int kRowsAtOnce = kWarpThreads / Stage::kScales;
  constexpr int kLoads = kPanelColumns / kRowsAtOnce;
  constexpr int kEvenRows = 32;  // in either layout, this many rows' scales are evenly spaced

  const plan::QuantizedView& weights = parameters.quantized;
  const int slices = plan::Decoded<Format>(parameters.problem).depth(0).slices;
  const auto own_scale = [] { return ptx::fresh_lane() % Stage::kScales; };
  const auto own_row = [] { return ptx::fresh_lane() / Stage::kScales; };
  const auto step_to = [&](int row) {
    return weights.scale_at<Format>(0, row, 0) - weights.scale_at<Format>(0, row - kRowsAtOnce, 0);
  };
  const int64_t step = step_to(kRowsAtOnce);
  const int64_t last_step = step_to(kEvenRows);
  RingCursor cursor(storage.rings.stage_ring);
  for_each_tile(storage.rings, [&](const plan::Tile& tile) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, cursor.advance()) {
      const int first_row = tile.column + panel * kPanelColumns + own_row();
      const int block = slice * Stage::kScales + own_scale();
      const int rows =
          block * Format::kBlockColumns < weights.columns ? weights.data.rows - first_row : 0;
      const Scale* next = weights.scale_at<Format>(tile.group, first_row, block);
      uint32_t loaded[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i * kRowsAtOnce < rows) loaded[i] = ptx::load_with_line(&next->code);
        next += (i + 1) * kRowsAtOnce % kEvenRows == 0 ? last_step : step;
        ptx::keep_in_register(next);  // or all the offsets would be, in its place
      }
      cursor.wait_until_empty();
      uint32_t* const scales = storage.stages[cursor.slot()].scales[panel][own_scale()];
      const uint32_t first_place = Stage::place_of(own_scale(), own_row());
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int row = i * kRowsAtOnce;
        scales[row - row % kWarpThreads + (first_place ^ row % kWarpThreads)] =
            Decoder<typename Format::Element>::prepare(
                Scale{static_cast<uint8_t>(loaded[i])}.value());
      }
      __syncwarp();
      if (ptx::lane() == 0) cursor.full().arrive();
    }
  });
}

}  // namespace ragtile::gpu
