// The warps that multiply.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/previous_sums.cuh"

namespace ragtile::gpu {

// What a warp holds of one slice: its 16 rows, which are read once and serve both panels, and the
// product of the scales for each of a thread's two rows in each panel.
template <class Tiling, int kPanels>
class Slice {
  static constexpr int kSteps = plan::kSliceDepth / ptx::kWgmmaDepth;

 public:
  // Rows past the group's end are read from a row of zeros. They would be dropped anyway, but
  // multiplying zeros draws less power, and power is what limits the clock.
  __device__ Slice(const Storage<Tiling>& storage, int first_row, int rows, int first_panel)
      : storage_(storage),
        first_panel_(first_panel),
        first_weights_(&storage.stages[0].panels[first_panel]),
        weights_(first_weights_) {
    const int row = ptx::lane() % plan::kWarpRows;
    const uint32_t offset = ptx::swizzled(first_row + row, ptx::lane() / plan::kWarpRows);
    const bool live = row < rows;
    row_address_ = live ? ptx::shared_address(storage.stages[0].slabs) + offset
                        : ptx::shared_address(storage.zero_row) + offset % plan::kSharedRowBytes;
    row_stride_ = live ? sizeof(Stage<Tiling>) : 0;
    scale_address_ = ptx::shared_address(&storage.scales[0].rows[first_row + ptx::lane() / 4 * 2]);
    ptx::keep_in_register(row_address_);
    ptx::keep_in_register(row_stride_);
    ptx::keep_in_register(scale_address_);
  }

  __device__ __forceinline__ void load(uint32_t slot) {
    weights_ = first_weights_.after(slot, sizeof(Stage<Tiling>));
    const uint32_t address = row_address_ + slot * row_stride_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      steps_[step] = ptx::load_matrices(address ^ step * ptx::kWgmmaDepth);  // ^ is the swizzle's +
    }
    const float2 row_scales = ptx::load_float2(scale_address_ + slot * sizeof(StageScales));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float panel_scale = storage_.scales[slot].panels[first_panel_ + panel];
      scales[panel] = {row_scales.x * panel_scale, row_scales.y * panel_scale};
    }
  }

  // The next group's columns follow in a short slice. Zeros in one operand remove them, because a
  // transposed copy has no NaN codes; up to the end of a step it has zeros of its own.
  __device__ __forceinline__ void keep_first(int columns) {
    static_assert(plan::kGroupAlignment == ptx::kWgmmaDepth);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      if (columns <= step * ptx::kWgmmaDepth) steps_[step] = {};
    }
  }

  __device__ __forceinline__ void start_product(ptx::Fragment<Tiling::kPanelColumns>& product,
                                                int panel) const {
    const ptx::SharedOperand weights = weights_.after(panel, sizeof(Stage<Tiling>::panels[0]));
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::wgmma(product, steps_[step], weights.descriptor(step * ptx::kWgmmaDepth), step > 0);
    }
    ptx::wgmma_commit();
  }

  float2 scales[kPanels];

 private:
  const Storage<Tiling>& storage_;
  int first_panel_;
  ptx::SharedOperand first_weights_;
  ptx::SharedOperand weights_;
  uint32_t row_address_;
  uint32_t row_stride_;
  uint32_t scale_address_;
  uint4 steps_[kSteps];
};

// The tensor cores add with fewer than 24 bits, so each slice is added to the sum here, in FP32.
template <class Fragment>
__device__ __forceinline__ void promote(Fragment& sums, Fragment& product, float2 scales) {
  ptx::claim(product);
#pragma unroll
  for (int i = 0; i < Fragment::kSize; ++i) {
    sums.values[i] = fmaf(i % 4 < 2 ? scales.x : scales.y, product.values[i], sums.values[i]);
  }
}

template <class Tiling, class Product, class Epilogue>
class Consumer {
  using Fragment = ptx::Fragment<Tiling::kPanelColumns>;
  using Previous = PreviousSums<Tiling, Product>;
  static constexpr bool kCanAdd =
      Product::kRaggedDepth && sizeof(typename Epilogue::Out) == sizeof(float);

 public:
  __device__ Consumer(const typename Epilogue::Parameters& parameters, Storage<Tiling>& storage,
                      int warp)
      : parameters_(parameters),
        storage_(storage),
        epilogue_(parameters, storage.staging[warp]),
        cursor_(storage.rings.stage_ring),
        product_(parameters.problem),
        warp_(warp) {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const plan::Tile end = for_each_tile(storage_.rings, [&](const plan::Tile& tile) {
      cursor_.make_uniform();
      const plan::Share share = Product::share(tile, warp_ / kWarpgroupWarps);
      const int first_row = share.first_row(warp_ % kWarpgroupWarps);
      const Destination to = plan::destination_of<Tiling>(tile, share, warp_ % kWarpgroupWarps);
      const plan::Depth depth = depth_of(tile);
      if constexpr (Product::kPanelsStandAlone) {
        if (depth.slices == 0) return store_empty_sums(to, share.panels);
      }
      if (share.panels == 2) return multiply<2>(to, depth, first_row, 0);
      if constexpr (Product::kPanelsStandAlone) {
        if (share.panels == 1) return multiply<1>(to, depth, first_row, share.first_panel);
      }
      keep_step<Tiling>(cursor_, depth.slices + Previous::stages(parameters_, depth));
    });
    epilogue_.wait_for_staging();
    return end.group != plan::Tile::kBadGroups;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ plan::Depth depth_of(const plan::Tile& tile) const {
    plan::Depth depth = product_.depth(tile.group);
    if constexpr (Product::kRaggedDepth) depth.slices = ptx::uniform(depth.slices);
    return depth;
  }

  // While one consumer's product runs, the other has about 160 cycles to promote and start its
  // next. All that can be is therefore done before the wait, or behind the promotion.
  template <int kPanels>
  __device__ __forceinline__ void multiply(Destination to, plan::Depth depth, int first_row,
                                           int first_panel) {
    Slice<Tiling, kPanels> slice(storage_, first_row, to.rows, first_panel);
    Fragment sums[kPanels] = {};
    Fragment product;

    // Returns whether the next slice has been loaded.
    const auto add_slice = [&](bool is_last) {
      bool loaded = false;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        slice.start_product(product, panel);
        const float2 scales = slice.scales[panel];
        if (panel + 1 < kPanels) {
          ptx::wgmma_wait();
        } else {
          loaded = finish_stage(slice, is_last);
        }
        promote(sums[panel], product, scales);
      }
      return loaded;
    };

    // A late slice leaves the inner loop, so that slices on time cost one branch each.
    int left = depth.slices - 1;
    bool loaded = false;
#pragma unroll 1
    do {
      cursor_.wait_until_full();
      slice.load(cursor_.slot());
#pragma unroll 1
      for (loaded = true; loaded && left > 0; --left) loaded = add_slice(false);
    } while (!loaded);
    if constexpr (Product::kRaggedDepth) {
      slice.keep_first(depth.columns - (depth.slices - 1) * plan::kSliceDepth);
    }
    add_slice(true);
    if constexpr (kCanAdd) {
      add_and_store(sums, to, first_row, first_panel);
    } else {
      epilogue_.store(sums, to);
    }
  }

  template <int kPanels>
  __device__ __forceinline__ void add_and_store(Fragment (&sums)[kPanels], Destination to,
                                                int first_row, int first_panel) {
    const int stages_each = parameters_.loads_previous_sums ? Previous::kStagesPerPanel : 0;
    keep_step<Tiling>(cursor_, first_panel * stages_each);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (stages_each > 0) Previous::add(sums[panel], first_row, storage_.stages, cursor_);
      epilogue_.store_panel(sums[panel], to.moved_right(panel * Tiling::kPanelColumns));
    }
    keep_step<Tiling>(cursor_, (plan::kPanels - first_panel - kPanels) * stages_each);
  }

  // Waits for the stage's last product, frees the stage, and loads the next slice if it has come.
  // Warps may disagree on that, so no wgmma instruction may depend on it.
  template <int kPanels>
  __device__ __forceinline__ bool finish_stage(Slice<Tiling, kPanels>& slice, bool is_last) {
    ptx::Barrier& empty = cursor_.empty();
    const uint32_t slot = cursor_.slot();
    cursor_.advance();
    const bool has_come = !is_last && __all_sync(kAllLanes, cursor_.is_full());
    ptx::wgmma_wait();
    // Loading this stage again is of no use, but cheaper than a branch.
    if (!is_last) slice.load(has_come ? cursor_.slot() : slot);
    __syncwarp();
    release_stage<Tiling>(empty);
    return has_come;
  }

  // There is nothing to sum, so the result is the bias, or zero.
  __device__ __forceinline__ void store_empty_sums(Destination to, int panels) {
    if (epilogue_.adds()) return;
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      Fragment sums[1] = {};
      epilogue_.store(sums, to.moved_right(panel * Tiling::kPanelColumns));
    }
  }

  const GemmParameters& parameters_;
  Storage<Tiling>& storage_;
  Epilogue epilogue_;
  RingCursor<Tiling::kStages> cursor_;
  Product product_;
  int warp_;
};

}  // namespace ragtile::gpu
