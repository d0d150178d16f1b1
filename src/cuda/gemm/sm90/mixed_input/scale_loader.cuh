// The two warps that bring the scales. Warp i serves m subtile i and n subtile i. It loads a round
// of as many k blocks as there are stages, ahead of their stages.
#pragma once

#include "cuda/gemm/sm90/mixed_input/record_loader.cuh"

namespace ragtile::gpu::sm90 {

// Copies one row's FP32 scales of a round, to `target_at(0)` and on.
template <int kBlocksPerRound>
__device__ __forceinline__ void copy_round(const View& scales, int matrix, int64_t row, int round,
                                           auto target_at) {
  const float* source = scales.at<float>(matrix, row, round);
#pragma unroll
  for (int i = 0; i < kBlocksPerRound; ++i, source += scales.column_stride) {
    if (round + i < scales.columns) ptx::cp_async(target_at(i), source);
  }
}

// For FP8 weights, what RecordLoader is for the others.
template <class Operands, class Product>
class FloatScaleLoader {
  using Geometry = typename Operands::Geometry;

 public:
  __device__ FloatScaleLoader(const MixedInputParameters& parameters, int n_subtile)
      : parameters_(parameters), n_subtile_(n_subtile) {}

  __device__ void prefetch_start(const Tile&) const {}

  __device__ __forceinline__ auto rounds_of(const Tile& tile) const {
    return [this, &tile](int round, auto scales_at) { load_round(tile, round, scales_at); };
  }

 private:
  __device__ __forceinline__ void load_round(const Tile& tile, int round, auto scales_at) const {
    const View& view = parameters_.problem.b_scales;
    if (n_subtile_ >= tile.n_subtiles) return;
#pragma unroll 1
    for (int own = ptx::lane(); own < Geometry::kSubtileColumns; own += kWarpThreads) {
      const int row =
          min(tile.column + n_subtile_ * Geometry::kSubtileColumns + own, view.rows - 1);
      copy_round<Geometry::kStages>(
          view, tile.group, stored_b_row<Product>(parameters_, row), round, [&](int i) {
            return &scales_at(i).b[n_subtile_][Operands::Scales::index_in_b(own)].each[0].scale;
          });
    }
  }

  const GemmParameters& parameters_;
  int n_subtile_;
};

template <class Operands, class Product>
using WeightScaleLoader =
    std::conditional_t<CopiesScales<typename Operands::Decoder>,
                       FloatScaleLoader<Operands, Product>,
                       std::conditional_t<StagesZeroPoints<typename Operands::Decoder>,
                                          ScaleAndZeroPointLoader<Operands, Product>,
                                          RecordLoader<Operands, Product>>>;

// The scales of a lane's two FP8 rows in one tile.
template <class Operands, class Product>
class RowScaleLoader {
  static constexpr int kRowsEach = kSubtileRows / kWarpThreads;
  static constexpr int kBlocksPerRound = Operands::Geometry::kStages;

 public:
  __device__ RowScaleLoader(const GemmParameters& parameters, const Tile& tile, int m_subtile)
      : view_(parameters.problem.a_scales), first_(m_subtile * kSubtileRows + ptx::lane()) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = tile.row + min(first_ + i * kWarpThreads, tile.rows - 1);
      sources_[i] = gathers_a<Product>(parameters) ? parameters.row_tokens[row] : row;
    }
  }

  __device__ __forceinline__ void load_round(const Tile& tile, int round, auto scales_at) const {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      if (first_ + i * kWarpThreads >= tile.rows) break;
      const uint32_t index = Operands::Scales::index_in_a(first_) + i * kWarpThreads;
      const auto target_at = [&](int j) { return &scales_at(j).a[index]; };
      if constexpr (!Operands::kIsPerToken) {
        copy_round<kBlocksPerRound>(view_, 0, sources_[i], round, target_at);
      } else if (const int last = view_.columns - 1 - round; last < kBlocksPerRound) {
        ptx::cp_async(target_at(last), view_.at<float>(0, sources_[i], 0));
      }
    }
  }

 private:
  const View& view_;
  int first_;
  int32_t sources_[kRowsEach];
};

// What stands in its place for BF16 rows.
struct NoRowScales {
  __device__ NoRowScales(const GemmParameters&, const Tile&, int) {}
  __device__ void load_round(const Tile&, int, auto) const {}
};

template <class Operands, class Product>
__device__ __forceinline__ void run_mixed_input_scale_loader(const MixedInputParameters& parameters,
                                                             MixedInputStorage<Operands>& storage,
                                                             int index) {
  constexpr int kBlocksPerRound = Operands::Geometry::kStages;
  constexpr bool kHasRowScales = requires { storage.scales[0].a; };
  using RowLoader =
      std::conditional_t<kHasRowScales, RowScaleLoader<Operands, Product>, NoRowScales>;
  const int k_blocks = Product(parameters.problem).k_range(0).k_blocks;
  const WeightScaleLoader<Operands, Product> weight_loader(parameters, index);
  PipelineState pipeline(storage.pipelines.operand_barriers);
  const auto scales_at = [&](int i) -> auto& { return storage.scales_at(pipeline.count() + i); };
  for_each_tile(storage.pipelines, [&](const Tile& tile) {
    const RowLoader row_loader(parameters, tile, index);
    auto load_weight_scales = weight_loader.rounds_of(tile);
#pragma unroll 1
    for (int round = 0; round < k_blocks; round += kBlocksPerRound) {
      row_loader.load_round(tile, round, scales_at);
      load_weight_scales(round, scales_at);
      if constexpr (kHasRowScales) ptx::cp_async_wait_all();
#pragma unroll 1
      for (int left = min(k_blocks - round, kBlocksPerRound); left > 0;
           --left, pipeline.advance()) {
        pipeline.wait_until_empty();
        __syncwarp();
        if (kWarpArrivals > 1 || ptx::elect_one()) pipeline.full().arrive();
      }
    }
  });
}

}  // namespace ragtile::gpu::sm90
