// The consumer warps of block FP8: the main loop over k blocks, with promotion to FP32.
#pragma once

#include "cuda/gemm/sm90/block_fp8/epilogue.cuh"
#include "cuda/gemm/sm90/block_fp8/storage.cuh"
#include "cuda/gemm/sm90/previous_output.cuh"

namespace ragtile::gpu::sm90 {

// What a warp holds of one k block: its 16 rows, which are read once and serve both n subtiles, and
// the product of the scales for each of a thread's two rows in each n subtile.
template <class Geometry, int kOwnSubtiles>
class KBlockOperands {
  static constexpr int kMmas = kBlockK / ptx::kWgmmaKBytes;

 public:
  // Rows past the group's end are read from a row of zeros. They would be dropped anyway, but
  // multiplying zeros draws less power, and power is what limits the clock.
  __device__ KBlockOperands(const Storage<Geometry>& storage, int first_row, int rows,
                            int first_n_subtile)
      : storage_(storage),
        first_n_subtile_(first_n_subtile),
        first_weights_(&storage.stages[0].b[first_n_subtile]),
        weights_(first_weights_) {
    const int row = ptx::lane() % kWarpRows;
    const uint32_t offset = ptx::swizzled(first_row + row, ptx::lane() / kWarpRows);
    const bool live = row < rows;
    row_address_ = live ? ptx::shared_address(storage.stages[0].a) + offset
                        : ptx::shared_address(storage.zero_row) + offset % kSharedRowBytes;
    row_stride_ = live ? sizeof(Stage<Geometry>) : 0;
    scale_address_ = ptx::shared_address(&storage.scales[0].rows[first_row + ptx::lane() / 4 * 2]);
    ptx::keep_in_register(row_address_);
    ptx::keep_in_register(row_stride_);
    ptx::keep_in_register(scale_address_);
  }

  __device__ __forceinline__ void load(uint32_t stage_index) {
    weights_ = first_weights_.after(stage_index, sizeof(Stage<Geometry>));
    const uint32_t address = row_address_ + stage_index * row_stride_;
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      a_fragments_[mma] =
          ptx::ldmatrix_x4(address ^ mma * ptx::kWgmmaKBytes);  // ^ is the swizzle's +
    }
    const float2 row_scales =
        ptx::ld_shared_f32x2(scale_address_ + stage_index * sizeof(StageScales));
#pragma unroll
    for (int n_subtile = 0; n_subtile < kOwnSubtiles; ++n_subtile) {
      const float n_subtile_scale =
          storage_.scales[stage_index].n_subtiles[first_n_subtile_ + n_subtile];
      scales[n_subtile] = {row_scales.x * n_subtile_scale, row_scales.y * n_subtile_scale};
    }
  }

  // The next group's columns follow in a short k block. Zeros in one operand remove them, because a
  // transposed copy has no NaN codes; up to the end of a wgmma it has zeros of its own.
  __device__ __forceinline__ void keep_first(int columns) {
    static_assert(kGroupAlignment == ptx::kWgmmaKBytes);
#pragma unroll
    for (int mma = 1; mma < kMmas; ++mma) {
      if (columns <= mma * ptx::kWgmmaKBytes) a_fragments_[mma] = {};
    }
  }

  __device__ __forceinline__ void issue_wgmmas(ptx::Fragment<Geometry::kSubtileColumns>& product,
                                               int n_subtile) const {
    ptx::wgmma_k_block(product, a_fragments_,
                       weights_.after(n_subtile, sizeof(Stage<Geometry>::b[0])));
  }

  float2 scales[kOwnSubtiles];

 private:
  const Storage<Geometry>& storage_;
  int first_n_subtile_;
  ptx::MatrixDescriptor first_weights_;
  ptx::MatrixDescriptor weights_;
  uint32_t row_address_;
  uint32_t row_stride_;
  uint32_t scale_address_;
  ptx::KBlockFragments a_fragments_;
};

// The tensor cores add with fewer than 24 bits, so each k block is accumulated here, in FP32.
template <class Fragment>
__device__ __forceinline__ void promote(Fragment& accumulator, Fragment& product, float2 scales) {
  ptx::fence_operand(product);
#pragma unroll
  for (int i = 0; i < Fragment::kSize; ++i) {
    accumulator.values[i] =
        fmaf(i % 4 < 2 ? scales.x : scales.y, product.values[i], accumulator.values[i]);
  }
}

template <class Geometry, GemmProduct Product, sm90::Epilogue<Geometry> Epilogue>
class Consumer {
  using Fragment = ptx::Fragment<Geometry::kSubtileColumns>;
  using Previous = PreviousOutput<Geometry, Product>;

 public:
  __device__ Consumer(const typename Epilogue::Parameters& parameters, Storage<Geometry>& storage,
                      int warp)
      : parameters_(parameters),
        storage_(storage),
        epilogue_(parameters, storage.staging[warp]),
        pipeline_(storage.pipelines.operand_barriers),
        product_(parameters.problem),
        warp_(warp) {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const Tile end = for_each_tile(storage_.pipelines, [&](const Tile& tile) {
      pipeline_.make_uniform();
      const WarpgroupWork work = Product::template work<Geometry>(tile, warp_ / kWarpgroupWarps);
      const int first_row = work.first_row<Geometry>(warp_ % kWarpgroupWarps);
      const Destination to = destination_of<Geometry>(tile, work, warp_ % kWarpgroupWarps);
      const KRange k_range = k_range_of(tile);
      if constexpr (Product::kSplitsTiles) {
        if (k_range.k_blocks == 0) return store_empty_product(to, work.n_subtiles);
      }
      if (work.n_subtiles == 2) return multiply<2>(to, k_range, first_row, 0);
      if constexpr (Product::kSplitsTiles) {
        if (work.n_subtiles == 1) return multiply<1>(to, k_range, first_row, work.first_n_subtile);
      }
      skip_stages<Geometry>(pipeline_, k_range.k_blocks + Previous::stages(parameters_, k_range));
    });
    epilogue_.wait_for_staging();
    return end.group != Tile::kBadGroups;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ KRange k_range_of(const Tile& tile) const {
    KRange k_range = product_.k_range(tile.group);
    if constexpr (Product::kKGrouped) k_range.k_blocks = ptx::uniform(k_range.k_blocks);
    return k_range;
  }

  // While one consumer's wgmmas run, the other has about 160 cycles to promote and issue its next
  // ones. So all other work is done before the wait, or is hidden behind the promotion.
  template <int kOwnSubtiles>
  __device__ __forceinline__ void multiply(Destination to, KRange k_range, int first_row,
                                           int first_n_subtile) {
    KBlockOperands<Geometry, kOwnSubtiles> k_block(storage_, first_row, to.rows, first_n_subtile);
    Fragment accumulator[kOwnSubtiles] = {};
    Fragment product;

    // Returns whether the next k block has been loaded.
    const auto add_k_block = [&](bool is_last) {
      bool loaded = false;
#pragma unroll
      for (int n_subtile = 0; n_subtile < kOwnSubtiles; ++n_subtile) {
        k_block.issue_wgmmas(product, n_subtile);
        const float2 scales = k_block.scales[n_subtile];
        if (n_subtile + 1 < kOwnSubtiles) {
          ptx::wgmma_wait_group();
        } else {
          loaded = finish_stage(k_block, is_last);
        }
        promote(accumulator[n_subtile], product, scales);
      }
      return loaded;
    };

    // A late k block leaves the inner loop, so that k blocks on time cost one branch each.
    int left = k_range.k_blocks - 1;
    bool loaded = false;
#pragma unroll 1
    do {
      pipeline_.wait_until_full();
      k_block.load(pipeline_.stage_index());
#pragma unroll 1
      for (loaded = true; loaded && left > 0; --left) loaded = add_k_block(false);
    } while (!loaded);
    if constexpr (Product::kKGrouped) {
      k_block.keep_first(k_range.columns - (k_range.k_blocks - 1) * kBlockK);
    }
    add_k_block(true);
    if constexpr (kCanAccumulate<Product, typename Epilogue::Out>) {
      add_and_store(accumulator, to, first_row, first_n_subtile);
    } else {
      epilogue_.store(accumulator, to);
    }
  }

  template <int kOwnSubtiles>
  __device__ __forceinline__ void add_and_store(Fragment (&accumulator)[kOwnSubtiles],
                                                Destination to, int first_row,
                                                int first_n_subtile) {
    const int stages_each = parameters_.loads_previous_output ? Previous::kStagesPerSubtile : 0;
    skip_stages<Geometry>(pipeline_, first_n_subtile * stages_each);
#pragma unroll
    for (int n_subtile = 0; n_subtile < kOwnSubtiles; ++n_subtile) {
      if (stages_each > 0)
        Previous::add(accumulator[n_subtile], first_row, storage_.stages, pipeline_);
      epilogue_.store_n_subtile(accumulator[n_subtile],
                                to.moved_right(n_subtile * Geometry::kSubtileColumns));
    }
    skip_stages<Geometry>(pipeline_, (kNSubtiles - first_n_subtile - kOwnSubtiles) * stages_each);
  }

  // Waits for the stage's last wgmma, releases the stage, and loads the next k block if it has
  // arrived. Warps may disagree on that, so no wgmma instruction may depend on it.
  template <int kOwnSubtiles>
  __device__ __forceinline__ bool finish_stage(KBlockOperands<Geometry, kOwnSubtiles>& k_block,
                                               bool is_last) {
    ptx::Mbarrier& empty = pipeline_.empty();
    const uint32_t stage_index = pipeline_.stage_index();
    pipeline_.advance();
    const bool has_arrived = !is_last && __all_sync(kAllLanes, pipeline_.is_full());
    ptx::wgmma_wait_group();
    // Loading this stage again is of no use, but cheaper than a branch.
    if (!is_last) k_block.load(has_arrived ? pipeline_.stage_index() : stage_index);
    __syncwarp();
    release_stage<Geometry>(empty);
    return has_arrived;
  }

  // There is nothing to sum, so the result is the bias, or zero.
  __device__ __forceinline__ void store_empty_product(Destination to, int n_subtiles) {
    if (epilogue_.adds()) return;
#pragma unroll 1
    for (int n_subtile = 0; n_subtile < n_subtiles; ++n_subtile) {
      Fragment accumulator[1] = {};
      epilogue_.store(accumulator, to.moved_right(n_subtile * Geometry::kSubtileColumns));
    }
  }

  const GemmParameters& parameters_;
  Storage<Geometry>& storage_;
  Epilogue epilogue_;
  PipelineState<Geometry::kStages> pipeline_;
  Product product_;
  int warp_;
};

}  // namespace ragtile::gpu::sm90
