// Products whose wgmmas read both operands from a pipeline's stages.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu::sm90 {

// Where a consumer's operands are in the first stage.
struct StagedOperands {
  ptx::MatrixDescriptor rows;
  ptx::MatrixDescriptor weights;
  uint32_t stage_bytes;

  // Calls `issue(rows, weights, follows_another)` along the stage's k block.
  __device__ __forceinline__ void for_each_wgmma(uint32_t stage_index, auto issue) const {
#pragma unroll
    for (int byte = 0; byte < kSharedRowBytes; byte += ptx::kWgmmaKBytes) {
      issue(rows.after(stage_index, stage_bytes).descriptor(byte),
            weights.after(stage_index, stage_bytes).descriptor(byte), byte > 0);
    }
  }
};

// BF16 accumulates over all of K. A stage is released when the next one's wgmmas have been issued.
template <int kColumns, int kStages>
__device__ __forceinline__ void multiply_plain(ptx::Fragment<kColumns>& sums,
                                               const StagedOperands& operands,
                                               PipelineState<kStages>& pipeline, int k_blocks,
                                               auto release) {
  ptx::Mbarrier* in_use = nullptr;
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
    pipeline.wait_until_full();
    ptx::wgmma_fence();
    operands.for_each_wgmma(pipeline.stage_index(),
                            [&](uint64_t a, uint64_t b, bool) { ptx::wgmma_bf16(sums, a, b); });
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<1>();
    if (k_block > 0) release(*in_use);
    in_use = &pipeline.empty();
  }
  ptx::wgmma_wait_group();
  ptx::fence_operand(sums);
  if (k_blocks > 0) release(*in_use);
}

}  // namespace ragtile::gpu::sm90
