// For a product that is added to an FP32 output. The copy engine could add, but the L2 does that at
// less than half the speed of memory. So what the output holds follows a tile's slices through the
// ring, and the consumers add it.
#pragma once

#include "cuda/gemm/rings.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu {

// A stage holds a box of all the tile's rows in the place of each panel.
template <class Tiling, class Product>
struct PreviousSums {
  static constexpr int kBoxColumns = plan::kSharedRowBytes / sizeof(float);
  static constexpr int kStageColumns = plan::kPanels * kBoxColumns;
  static constexpr int kStagesPerPanel = Tiling::kPanelColumns / kStageColumns;

  static_assert(plan::kPanels * kStagesPerPanel <= Tiling::kStages,
                "the next tile is asked for before them");

  // The same for both blocks of a pair, whatever their panels.
  static __device__ int stages(const GemmParameters& parameters, const plan::Depth& depth) {
    const bool loads = Product::kRaggedDepth && parameters.loads_previous_sums && depth.slices > 0;
    return loads ? plan::kPanels * kStagesPerPanel : 0;
  }

  template <class Stage>
  static __device__ void load(const GemmParameters& parameters, const plan::Tile& tile, int part,
                              Stage& stage, ptx::Barrier& full) {
    static_assert(sizeof stage.panels[0] == sizeof(Box<plan::kTileRows>));
    if (part >= tile.panels * kStagesPerPanel) return full.arrive();
    full.arrive_expecting(sizeof stage.panels);
#pragma unroll
    for (int box = 0; box < plan::kPanels; ++box) {
      const int column = tile.column + part * kStageColumns + box * kBoxColumns;
      ptx::load_box(&stage.panels[box], parameters.previous_sums, {column, tile.row, tile.group},
                    full);
    }
  }

  // Takes one panel's stages from the ring. `first_row` is the warp's, in the tile.
  template <class Stage>
  static __device__ __forceinline__ void add(ptx::Fragment<Tiling::kPanelColumns>& sums,
                                             int first_row, const Stage* stages,
                                             RingCursor<Tiling::kStages>& cursor) {
    constexpr int kBoxValues = ptx::Fragment<kBoxColumns>::kSize;
#pragma unroll
    for (int part = 0; part < kStagesPerPanel; ++part, cursor.advance()) {
      cursor.wait_until_full();
#pragma unroll
      for (int box = 0; box < plan::kPanels; ++box) {
        const uint8_t* rows =
            &stages[cursor.slot()].panels[box].bytes[first_row * plan::kSharedRowBytes];
        float* const values = &sums.values[(part * plan::kPanels + box) * kBoxValues];
        const int lane = ptx::fresh_lane();
#pragma unroll
        for (int i = 0; i < kBoxValues; i += 2) {
          const auto pair = *reinterpret_cast<const float2*>(rows + ptx::place_of_floats(lane, i));
          values[i] += pair.x;
          values[i + 1] += pair.y;
        }
      }
      ptx::fence_before_copies();  // or the next load could overtake these reads
      __syncwarp();
      release_stage<Tiling>(cursor.empty());
    }
  }
};

}  // namespace ragtile::gpu
