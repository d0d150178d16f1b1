// The warps that multiply.
#pragma once

#include "cuda/gemm/epilogue.cuh"

namespace ragtile::gpu {

// A warp's 16 rows of one slice, in registers: read once, they serve both panels.
class RowOperand {
 public:
  static constexpr int kSteps = plan::kSliceDepth / ptx::kWgmmaDepth;

  // Rows past the group's end are read from a row of zeros. They would be dropped anyway, but
  // multiplying zeros draws less power, and power is what limits the clock.
  __device__ RowOperand(const Storage& storage, int first_row, int rows) {
    const int row = ptx::lane() % plan::kWarpRows;
    const uint32_t offset = ptx::swizzled(first_row + row, ptx::lane() / plan::kWarpRows);
    const bool live = row < rows;
    address_ = live ? ptx::shared_address(storage.stages[0].slabs) + offset
                    : ptx::shared_address(storage.zero_row) + offset % plan::kSharedRowBytes;
    stage_stride_ = live ? sizeof(Stage) : 0;
    ptx::keep_in_register(address_);
    ptx::keep_in_register(stage_stride_);
  }

  __device__ __forceinline__ void load(const StageCursor& cursor) {
    cursor.wait_until_full();
    const uint32_t address = address_ + cursor.slot() * stage_stride_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      steps_[step] = ptx::load_matrices(address ^ step * ptx::kWgmmaDepth);  // ^ is the swizzle's +
    }
  }

  __device__ __forceinline__ void start_product(ptx::Fragment& product, const void* panel) const {
    const ptx::SharedOperand weights(panel);
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::wgmma(product, steps_[step], weights.descriptor(step * ptx::kWgmmaDepth), step > 0);
    }
    ptx::wgmma_commit();
  }

 private:
  uint32_t address_;
  uint32_t stage_stride_;
  uint4 steps_[kSteps];
};

// The tensor cores add with fewer than 24 bits, so each slice is added to the sum here, in FP32.
__device__ __forceinline__ void promote(ptx::Fragment& sums, const ptx::Fragment& product,
                                        float2 scales) {
#pragma unroll
  for (int i = 0; i < ptx::Fragment::kSize; ++i) {
    sums.values[i] = fmaf(i % 4 < 2 ? scales.x : scales.y, product.values[i], sums.values[i]);
  }
}

template <class Out, int kBlocks>
class Consumer {
 public:
  __device__ Consumer(const GemmParameters& parameters, Storage& storage, int warp)
      : storage_(storage),
        epilogue_(parameters, storage.staging[warp]),
        cursor_(storage.stage_ring),
        slices_(parameters.problem.slices()),
        warp_(warp) {}

  __device__ __forceinline__ void run() {
    for_each_tile<kBlocks>(storage_, [&](const plan::Tile& tile) {
      cursor_.make_uniform();
      const plan::Share share = plan::share_of(tile, warp_ / kWarpgroupWarps);
      const int first_row = share.first_row(warp_ % kWarpgroupWarps);
      const Destination to = plan::destination_of(tile, share, warp_ % kWarpgroupWarps);
      if (slices_ == 0) {
        store_empty_sums(to, share.panels);
      } else if (share.panels == 2) {
        multiply<2>(to, first_row, 0);
      } else if (share.panels == 1) {
        multiply<1>(to, first_row, share.first_panel);
      } else {
        keep_step();
      }
    });
    epilogue_.wait_for_staging();
  }

 private:
  template <int kPanels>
  __device__ __forceinline__ void multiply(Destination to, int first_row, int first_panel) {
    RowOperand operand(storage_, first_row, to.rows);
    ptx::Fragment sums[kPanels] = {};
    ptx::Fragment product;

    const auto add_slice = [&](bool is_last) {
      const Stage& stage = storage_.stages[cursor_.slot()];
      const StageScales& scales = storage_.scales[cursor_.slot()];
      const float* own_scales = &scales.rows[first_row + ptx::lane() / 4];
      const float2 row_scales = {own_scales[0], own_scales[8]};
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const float panel_scale = scales.panels[first_panel + panel];
        operand.start_product(product, &stage.panels[first_panel + panel]);
        const float2 both = {row_scales.x * panel_scale, row_scales.y * panel_scale};
#ifndef LAB_NO_OVERLAP
        if (is_last && panel > 0) epilogue_.store(sums[panel - 1], to.panel(panel - 1));
#endif
        ptx::wgmma_wait();
        if (panel == kPanels - 1) {
          release_stage();
          if (!is_last) operand.load(cursor_);  // arrives during the promotion
        }
        ptx::claim(product);
        promote(sums[panel], product, both);
      }
    };

    operand.load(cursor_);
#pragma unroll 1
    for (int slice = 1; slice < slices_; ++slice) add_slice(false);
    add_slice(true);
#ifdef LAB_NO_OVERLAP
    if (kPanels == 2) epilogue_.store(sums[0], to);
#endif
    epilogue_.store(sums[kPanels - 1], to.panel(kPanels - 1));
  }

  // K is zero, so the result is the bias.
  __device__ __forceinline__ void store_empty_sums(Destination to, int panels) {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      ptx::Fragment sums = {};
      epilogue_.store(sums, to.panel(panel));
    }
  }

  __device__ __forceinline__ void keep_step() {
#pragma unroll 1
    for (int slice = 0; slice < slices_; ++slice) {
      cursor_.wait_until_full();
      __syncwarp();  // a lane left behind could miss the phase
      release_stage();
    }
  }

  __device__ __forceinline__ void release_stage() {
    if (ptx::lane() < kBlocks) arrive_in<kBlocks>(ptx::lane(), cursor_.empty());
    cursor_.advance();
  }

  Storage& storage_;
  Epilogue<Out> epilogue_;
  StageCursor cursor_;
  int slices_;
  int warp_;
};

}  // namespace ragtile::gpu
