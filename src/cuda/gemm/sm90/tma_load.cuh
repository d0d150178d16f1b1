// The producer warp, which fills the stages by TMA.
#pragma once

#include "cuda/gemm/sm90/previous_output.cuh"
#include "cuda/gemm/sm90/row_gather.cuh"

namespace ragtile::gpu::sm90 {

// The copies that bring one k block of a tile's operands.
template <class Geometry, class Product>
class TmaLoads {
 public:
  __device__ TmaLoads(const GemmParameters& parameters, const Tile& tile, int block)
      : parameters_(parameters), tile_(tile), block_(block) {
    int loaded_rows = 0;
#pragma unroll
    for (int m_subtile = 0; m_subtile < kMSubtiles; ++m_subtile) {
      const int rows = tile.n_subtiles > 0 && !gathers_a<Product>(parameters)
                           ? tile.rows_from(m_subtile * kSubtileRows, kSubtileRows)
                           : 0;
      pool_entries_[m_subtile] = rows > 0 ? LoadPool::shortest_covering(rows) : kNoLoad;
      if (rows > 0) loaded_rows += LoadPool::height(pool_entries_[m_subtile]);
    }
    bytes_ = tile.n_subtiles * Geometry::kSubtileColumns * Geometry::kWeightRowBytes +
             loaded_rows * Geometry::kRowBoxes * kSharedRowBytes;
  }

  template <class Stage>
  __device__ void issue(int first_column, int k_block, Stage& stage, ptx::Mbarrier& full) const {
    full.arrive_expect_tx(bytes_);
#pragma unroll
    for (int n_subtile = 0; n_subtile < kNSubtiles; ++n_subtile) {
      if (n_subtile >= tile_.n_subtiles) break;
      const ptx::BoxStart start{
          first_column + k_block * Geometry::kWeightRowBytes,
          Product::b_row(parameters_.problem, tile_, n_subtile, Geometry::kSubtileColumns),
          Product::b_matrix(tile_.group)};
      const bool multicasts = Geometry::kClusterBlocks > 1 && tile_.multicast;
      if (multicasts && n_subtile != block_) continue;
      if constexpr (Product::kInterleavesB) {
        const auto row = static_cast<int32_t>(parameters_.interleaving.place_in_run(start.row));
        const ptx::BoxStart in_run{start.column, row, start.matrix};
        multicasts ? ptx::tma_load_4d_multicast(&stage.b[n_subtile], parameters_.b, in_run, full)
                   : ptx::tma_load_4d(&stage.b[n_subtile], parameters_.b, in_run, full);
      } else {
        multicasts ? ptx::tma_load_multicast(&stage.b[n_subtile], parameters_.b, start, full)
                   : ptx::tma_load(&stage.b[n_subtile], parameters_.b, start, full);
      }
    }
#pragma unroll
    for (int m_subtile = 0; m_subtile < kMSubtiles; ++m_subtile) {
      if (pool_entries_[m_subtile] == kNoLoad) break;
#pragma unroll
      for (int box = 0; box < Geometry::kRowBoxes; ++box) {
        const int column = first_column + k_block * Geometry::kBlockK +
                           box * Geometry::kBlockK / Geometry::kRowBoxes;
        ptx::tma_load(&stage.a[box * kMSubtiles + m_subtile],
                      parameters_.a_pool[pool_entries_[m_subtile]],
                      {column, tile_.row + m_subtile * kSubtileRows}, full);
      }
    }
  }

 private:
  static constexpr int kNoLoad = -1;

  const GemmParameters& parameters_;
  const Tile& tile_;
  int block_;
  int pool_entries_[kMSubtiles];
  uint32_t bytes_;
};

template <class Roles>
__device__ __forceinline__ void run_tma_loader(const GemmParameters& parameters,
                                               typename Roles::Shared& storage, int block) {
  using Previous = PreviousOutput<typename Roles::Geometry, typename Roles::Product>;
  using Gather =
      std::conditional_t<Roles::Product::kGathersA, RowGather<typename Roles::Geometry>, NoGather>;
  const typename Roles::Product product(parameters.problem);
  PipelineState pipeline(storage.pipelines.operand_barriers);
  for_each_tile(storage.pipelines, [&](const Tile& tile) {
    const KRange k_range = product.k_range(tile.group);
    const int stages = k_range.k_blocks + Previous::stages(parameters, k_range);
    // Early enough that the next tile is known by the time this one's last load is issued.
    const int k_blocks_before_request = max(stages - Roles::Geometry::kStages, 0);
    const TmaLoads<typename Roles::Geometry, typename Roles::Product> loads(parameters, tile,
                                                                            block);
    const Gather gather(parameters, storage.row_offsets, tile);
    for (int k_block = 0;; ++k_block, pipeline.advance()) {
      if (k_block == k_blocks_before_request && block == 0 && ptx::elect_one()) {
        storage.pipelines.tile_wanted.arrive();
      }
      if (k_block == k_range.k_blocks) break;
      pipeline.wait_until_empty();
      auto& stage = storage.stages[pipeline.stage_index()];
      if (ptx::elect_one()) loads.issue(k_range.first_column, k_block, stage, pipeline.full());
      gather.issue(k_block, stage, pipeline.full());
    }
    if constexpr (Roles::Product::kKGrouped) {
#pragma unroll 1
      for (int part = 0; part < stages - k_range.k_blocks; ++part, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (ptx::elect_one())
          Previous::load(parameters, tile, part, storage.stages[pipeline.stage_index()],
                         pipeline.full());
      }
    }
  });
  if constexpr (Roles::Product::kGathersA) ptx::cp_async_wait_all();
}

}  // namespace ragtile::gpu::sm90
