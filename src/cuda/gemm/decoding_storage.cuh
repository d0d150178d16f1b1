// The shared memory of the kernel that decodes microscaled weights, and the warps that bring their
// scales.
#pragma once

#include "cuda/gemm/decoders.cuh"
#include "cuda/gemm/rings.cuh"
#include "cuda/quantize/run.cuh"

namespace ragtile::gpu {

template <class Format>
struct DecodingStage {
  using Tiling = plan::Decoding<Format>;
  static constexpr int kScales = Tiling::kSliceDepth / Format::kBlockColumns;

  Box<plan::kSlabRows> slabs[Tiling::kRowBoxes * plan::kSlabs];
  uint4 panels[plan::kPanels][Tiling::kPanelColumns][Tiling::kWeightRowBytes / sizeof(uint4)];
  uint32_t scales[plan::kPanels][kScales][Tiling::kPanelColumns];  // as the decoder prepares them
};

template <class Format>
struct DecodingStorage {
  DecodingStage<Format> stages[plan::Decoding<Format>::kStages];
  Rings<plan::Decoding<Format>> rings;
};

constexpr int kScalesPerWord = 4;

// In either layout, the four scales from a multiple of four are neighbours. Past an edge they are
// 0.
template <class Format>
__device__ __forceinline__ uint32_t load_scale_word(const plan::QuantizedView& weights, int group,
                                                    int row, int word) {
  const int column = word * kScalesPerWord;
  const plan::View scales{.data = weights.scale_at<Format>(group, row, column),
                          .rows = row < weights.data.rows ? 1 : 0,
                          .columns = ceil_div(weights.columns, Format::kBlockColumns) - column,
                          .column_stride = weights.scales.column_stride};
  Run<uint8_t, kScalesPerWord> run;
  run.load(scales, {});
  return run.words[0];
}

// One warp serves one panel. It converts each scale once, which four consumer lanes would repeat.
template <class Format>
__device__ __forceinline__ void run_microscale_loader(const DecodingParameters& parameters,
                                                      DecodingStorage<Format>& storage, int panel) {
  using Tiling = plan::Decoding<Format>;
  constexpr int kScales = DecodingStage<Format>::kScales;
  constexpr int kRowsEach = Tiling::kPanelColumns / kWarpThreads;
  constexpr int kWords = ceil_div(kScales, kScalesPerWord);
  const int slices = plan::Decoded<Format>(parameters.problem).depth(0).slices;
  RingCursor cursor(storage.rings.stage_ring);
  for_each_tile(storage.rings, [&](const plan::Tile& tile) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, cursor.advance()) {
      const int first_row = tile.column + panel * Tiling::kPanelColumns + ptx::fresh_lane();
      const uint32_t first_scale = slice * kScales;
      uint32_t words[kRowsEach][kWords];
#pragma unroll
      for (int i = 0; i < kRowsEach * kWords; ++i) {
        words[i / kWords][i % kWords] = load_scale_word<Format>(
            parameters.quantized, tile.group, first_row + i / kWords * kWarpThreads,
            first_scale / kScalesPerWord + i % kWords);
      }
      cursor.wait_until_empty();
      auto& scales = storage.stages[cursor.slot()].scales[panel];
#pragma unroll
      for (int i = 0; i < kRowsEach * kScales; ++i) {
        const int row = i / kScales;
        const int place = first_scale % kScalesPerWord + i % kScales;
        const uint32_t word = words[row][i % kScales / kScalesPerWord];
        const typename Format::Scale scale{
            static_cast<uint8_t>(word >> place % kScalesPerWord * 8)};
        scales[i % kScales][row * kWarpThreads + ptx::lane()] =
            Decoder<typename Format::Element>::prepare(scale.value());
      }
      __syncwarp();
      if (ptx::lane() == 0) cursor.full().arrive();
    }
  });
}

}  // namespace ragtile::gpu
