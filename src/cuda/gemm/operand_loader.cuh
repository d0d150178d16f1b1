// The warp that has the copy engine fill the stages.
#pragma once

#include "cuda/gemm/previous_sums.cuh"

namespace ragtile::gpu {

// The copies that bring one slice of a tile's operands.
template <class Tiling, class Product>
class OperandLoads {
 public:
  __device__ OperandLoads(const GemmParameters& parameters, const plan::Tile& tile, int block)
      : parameters_(parameters), tile_(tile), block_(block) {
    int loaded_rows = 0;
#pragma unroll
    for (int slab = 0; slab < plan::kSlabs; ++slab) {
      const int rows =
          tile.panels > 0 ? tile.rows_from(slab * plan::kSlabRows, plan::kSlabRows) : 0;
      pool_entries_[slab] = rows > 0 ? plan::LoadPool::shortest_covering(rows) : kNoLoad;
      if (rows > 0) loaded_rows += plan::LoadPool::height(pool_entries_[slab]);
    }
    bytes_ = tile.panels * Tiling::kPanelColumns * Tiling::kWeightRowBytes +
             loaded_rows * Tiling::kRowBoxes * plan::kSharedRowBytes;
  }

  template <class Stage>
  __device__ void issue(int first_column, int slice, Stage& stage, ptx::Barrier& full) const {
    full.arrive_expecting(bytes_);
#pragma unroll
    for (int panel = 0; panel < plan::kPanels; ++panel) {
      if (panel >= tile_.panels) break;
      const ptx::BoxStart start{
          first_column + slice * Tiling::kWeightRowBytes,
          Product::b_row(parameters_.problem, tile_, panel, Tiling::kPanelColumns),
          Product::b_matrix(tile_.group)};
      if (Tiling::kBlocks == 1 || !tile_.shares_weights) {
        ptx::load_box(&stage.panels[panel], parameters_.weights, start, full);
      } else if (panel == block_) {
        ptx::load_box_for_pair(&stage.panels[panel], parameters_.weights, start, full);
      }
    }
#pragma unroll
    for (int slab = 0; slab < plan::kSlabs; ++slab) {
      if (pool_entries_[slab] == kNoLoad) break;
#pragma unroll
      for (int box = 0; box < Tiling::kRowBoxes; ++box) {
        const int column = first_column + slice * Tiling::kSliceDepth +
                           box * Tiling::kSliceDepth / Tiling::kRowBoxes;
        ptx::load_box(&stage.slabs[box * plan::kSlabs + slab],
                      parameters_.row_pool[pool_entries_[slab]],
                      {column, tile_.row + slab * plan::kSlabRows}, full);
      }
    }
  }

 private:
  static constexpr int kNoLoad = -1;

  const GemmParameters& parameters_;
  const plan::Tile& tile_;
  int block_;
  int pool_entries_[plan::kSlabs];
  uint32_t bytes_;
};

template <class Roles>
__device__ __forceinline__ void run_operand_loader(const GemmParameters& parameters,
                                                   typename Roles::Shared& storage, int block) {
  using Previous = PreviousSums<typename Roles::Tiling, typename Roles::Product>;
  const typename Roles::Product product(parameters.problem);
  RingCursor cursor(storage.rings.stage_ring);
  for_each_tile(storage.rings, [&](const plan::Tile& tile) {
    const plan::Depth depth = product.depth(tile.group);
    const int stages = depth.slices + Previous::stages(parameters, depth);
    // Early enough that the next tile is known when this one's last stage has been asked for.
    const int slices_before_request = greater(stages - Roles::Tiling::kStages, 0);
    const OperandLoads<typename Roles::Tiling, typename Roles::Product> loads(parameters, tile,
                                                                              block);
    for (int slice = 0;; ++slice, cursor.advance()) {
      if (slice == slices_before_request && block == 0 && ptx::elect_one()) {
        storage.rings.tile_wanted.arrive();
      }
      if (slice == depth.slices) break;
      cursor.wait_until_empty();
      if (ptx::elect_one()) {
        loads.issue(depth.first_column, slice, storage.stages[cursor.slot()], cursor.full());
      }
    }
    if constexpr (Roles::Product::kRaggedDepth) {
#pragma unroll 1
      for (int part = 0; part < stages - depth.slices; ++part, cursor.advance()) {
        cursor.wait_until_empty();
        if (ptx::elect_one())
          Previous::load(parameters, tile, part, storage.stages[cursor.slot()], cursor.full());
      }
    }
  });
}

}  // namespace ragtile::gpu
