// The consumer warps of mixed input. Only wgmma's A operand can come from registers,
// so the decoded weights are A and the result is transposed. A warpgroup takes one n subtile.
#pragma once

#include "cuda/gemm/sm90/mixed_input/storage.cuh"

namespace ragtile::gpu::sm90 {

template <MixedInputOperands Operands, class Product, class Epilogue>
class MixedInputConsumer {
  using Geometry = typename Operands::Geometry;
  using Format = typename Operands::Decoder::Format;
  using Parameters = typename Epilogue::Parameters;

  static_assert(kProducts * kSubtileRows == Geometry::kSubtileColumns);

 public:
  __device__ MixedInputConsumer(const Parameters& parameters, MixedInputStorage<Operands>& storage,
                                int warp)
      : parameters_(parameters),
        storage_(storage),
        pipeline_(storage.pipelines.operand_barriers),
        decoder_(storage.tables, parameters.quantized_weights.high_first),
        k_blocks_(Product(parameters.problem).k_range(0).k_blocks),
        own_{warp / kWarpgroupWarps,
             static_cast<uint32_t>(warp % kWarpgroupWarps * kWarpThreads + ptx::lane()) /
                 ptx::kRowLanes * kColumnsEach} {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const Tile end = for_each_tile(storage_.pipelines, [&](const Tile& tile) {
      pipeline_.make_uniform();
      if (own_.n_subtile >= tile.n_subtiles) return skip_stages<Geometry>(pipeline_, k_blocks_);
      if (tile.rows <= 16) return multiply<16>(tile);
      if (tile.rows <= 32) return multiply<32>(tile);
      if (tile.rows <= 64) return multiply<64>(tile);
      multiply<128>(tile);
    });
    return end.group != Tile::kBadGroups;
  }

 private:
  [[nodiscard]] __device__ ThreadPatch patch_of(const Tile& tile) const {
    const int own_row = ptx::laneid() % ptx::kRowLanes * 2;
    const uint32_t column = tile.column + own_.n_subtile * Geometry::kSubtileColumns + own_.first;
    return {static_cast<uint32_t>(tile.group), column, static_cast<uint32_t>(tile.row + own_row),
            tile.rows - own_row, own_.flip_of(column)};
  }

  // Registers are scarce in the main loop, so four lanes that have the same columns hold one each.
  [[nodiscard]] __device__ __forceinline__ float load_global_scale(const ThreadPatch& patch) const {
    const QuantizedView& weights = parameters_.quantized_weights;
    const uint32_t column = min<uint32_t>(
        patch.column + (ptx::laneid() % kColumnsEach ^ patch.flip), weights.data.rows - 1);
    return weights.context<Format>(patch.group, stored_b_row<Product>(parameters_, column))
        .global_scale;
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    const float global_scale = load_global_scale(patch_of(tile));
    TransposedAccumulator<kRows> accumulator = {};
    typename Operands::template KBlock<kRows> k_block(decoder_, own_);
    const auto stage = [&]() -> auto& { return storage_.stages[pipeline_.stage_index()]; };
    const auto begin_stage = [&] {
      pipeline_.wait_until_full();
      k_block.begin(stage(), storage_.scales_at(pipeline_.count()));
    };

    if (k_blocks_ > 0) begin_stage();
#pragma unroll 1
    for (int left = k_blocks_; left > 0; --left) {
      const auto& scales = storage_.scales_at(pipeline_.count());
      k_block.issue(accumulator, stage(), scales);
      ptx::Mbarrier& empty = pipeline_.empty();
      pipeline_.advance();
      if (left > 1) begin_stage();
      k_block.finish(accumulator, scales, left == 1);
      __syncwarp();
      release_stage<Geometry>(empty);
    }
#pragma unroll
    for (auto& fragment : accumulator) ptx::fence_operand(fragment);
    ColumnFloats output_scales;
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      output_scales[i] =
          Operands::Decoder::kShrunkBy *
          (Format::kHasGlobalScale ? __shfl_sync(kAllLanes, global_scale, i, kColumnsEach) : 1);
    }
    Epilogue::template store<kRows>(parameters_, patch_of(tile), accumulator, output_scales);
  }

  const Parameters& parameters_;
  MixedInputStorage<Operands>& storage_;
  PipelineState<Geometry::kStages> pipeline_;
  typename Operands::Decoder decoder_;
  int k_blocks_;
  typename Operands::OwnWeights own_;
};

}  // namespace ragtile::gpu::sm90
