// The main loops of the single-wave kernel. Both make their sums in the grouped kernel's order.
#pragma once

#include "cuda/gemm/sm90/plain/mainloop.cuh"
#include "cuda/gemm/sm90/single_wave/tile.cuh"

namespace ragtile::gpu::sm90::single_wave {

__device__ __forceinline__ void release(ptx::Mbarrier& empty) {
  __syncwarp();
  if (ptx::lane() < kWarpArrivals) empty.arrive();
}

__device__ __forceinline__ StagedOperands operands_of(const auto& storage, int warp,
                                                      int k_block = 0) {
  const auto& [b, a] = storage.stages[0];
  return {
      ptx::MatrixDescriptor(&a[k_block]).after(warp / kWarpgroupWarps, sizeof(Box<kSubtileRows>)),
      ptx::MatrixDescriptor(&b[k_block]), sizeof storage.stages[0]};
}

template <class Geometry>
struct Plain {
  static constexpr int kBlockK = kSharedRowBytes / sizeof(formats::BFloat16);
  static constexpr int kRunKBlocks = 1;
  using Shared = Storage<Geometry, 1>;

  static __device__ void load_scales(const Parameters&, Shared&) {}

  static __device__ __forceinline__ void multiply(const Parameters& parameters, Shared& storage,
                                                  int warp,
                                                  ptx::Fragment<Geometry::kColumns>& sums) {
    PipelineState pipeline(storage.operand_barriers);
    multiply_plain(sums, operands_of(storage, warp), pipeline, parameters.k_blocks,
                   [](ptx::Mbarrier& empty) { release(empty); });
  }
};

template <class Geometry>
class BlockFp8 {
  using Fragment = ptx::Fragment<Geometry::kColumns>;
  // Two consumers take turns at the tensor cores. One that is alone must overlap its own wgmmas.
  static constexpr int kKBlocks = Geometry::kConsumers == 1 ? 2 : 1;
  static constexpr int kScaleRows = formats::Fp8_128x128::kBlockRows;
  static constexpr int kColumnGroup = 16;  // tiles start at multiples of it

 public:
  static constexpr int kBlockK = ragtile::kBlockK;
  // The k blocks that are multiplied without a pause. ptxas lets no wgmma stay in flight from one
  // turn of a loop to the next, and narrow tiles would gain less than longer code costs.
  static constexpr int kRunKBlocks = kKBlocks == 2 && Geometry::kColumns >= 64 ? 4 : kKBlocks;
  using Shared = Storage<Geometry, kKBlocks>;

  // Each lane has one k block of a round, so that a copy reads whole sectors.
  static __device__ __forceinline__ void load_scales(const Parameters& parameters,
                                                     Shared& storage) {
    constexpr int kRowsAtOnce = kScaleThreads / kRoundKBlocks;
    const GemmProblem& problem = parameters.problem;
    const int own_row = static_cast<int>(threadIdx.x % kScaleThreads) / kRoundKBlocks;
    const int rows = min(problem.out.rows - first_row<Geometry>(), Geometry::kRows);
    const int scale_row =
        min(first_column<Geometry>() / kScaleRows + own_row, problem.b_scales.rows - 1);
    PipelineState rounds(storage.round_barriers);
#pragma unroll 1
    for (int first = 0; first < parameters.k_blocks; first += kRoundKBlocks, rounds.advance()) {
      rounds.wait_until_empty();
      __syncwarp();  // a lane left behind could miss a phase
      const int k_block = min(first + ptx::lane() % kRoundKBlocks, parameters.k_blocks - 1);
      auto& scales = storage.scales[rounds.stage_index()][ptx::lane() % kRoundKBlocks];
      if (own_row < 2 && !parameters.channel_scales.present())
        ptx::cp_async(&scales.weights[own_row], problem.b_scales.at<float>(0, scale_row, k_block));
      const float* source = problem.a_scales.at<float>(0, first_row<Geometry>() + own_row, k_block);
#pragma unroll 4
      for (int row = own_row; row < rows; row += kRowsAtOnce) {
        ptx::cp_async(&scales.rows[row], source);
        source += kRowsAtOnce * problem.a_scales.row_stride;
      }
      rounds.full().cp_async_arrive();
    }
    ptx::cp_async_wait_all();
  }

  static __device__ __forceinline__ void multiply(const Parameters& parameters, Shared& storage,
                                                  int warp, Fragment& sums) {
    PipelineState pipeline(storage.operand_barriers);
    PipelineState rounds(storage.round_barriers);
#pragma unroll 1
    for (int left = parameters.k_blocks; left > 0; left -= kRoundKBlocks, rounds.advance()) {
      rounds.wait_until_full();
#pragma unroll 1
      for (int first = 0; first < min(left, kRoundKBlocks); first += kRunKBlocks) {
        multiply_run(storage, warp, pipeline, sums, [&](int i) {
          const auto& scales = storage.scales[rounds.stage_index()][first + i];
          const Factors factors = factors_of(parameters, scales, warp);
          // Past the last k block, the product is zero, and this keeps even the sign of a sum.
          return i == 0 || first + i < left ? factors : Factors{{-0.0F, -0.0F}, {-0.0F, -0.0F}};
        });
      }
      release(rounds.empty());
    }
  }

 private:
  // For a thread's two rows, with each of the weights' scales.
  struct Factors {
    float2 first;
    float2 second;
  };

  static __device__ __forceinline__ Factors factors_of(const Parameters& parameters,
                                                       const typename Shared::Scales& scales,
                                                       int warp) {
    const float* const own = &scales.rows[warp * kWarpRows + ptx::lane() / ptx::kRowLanes];
    const auto times = [&](float weight_scale) -> float2 {
      if (parameters.channel_scales.present()) weight_scale = 1;
      return {own[0] * weight_scale, own[8] * weight_scale};
    };
    return {times(scales.weights[0]), times(scales.weights[1])};
  }

  // Each k block is promoted while the next one is multiplied.
  static __device__ __forceinline__ void multiply_run(Shared& storage, int warp, auto& pipeline,
                                                      Fragment& sums, auto factors_at) {
    Fragment products[kKBlocks];
    auto ahead = pipeline;
    const auto issue = [&](int i) {
      if (i % kKBlocks == 0) ahead.wait_until_full();
      ptx::wgmma_fence();
      operands_of(storage, warp, i % kKBlocks)
          .for_each_wgmma(ahead.stage_index(), [&](uint64_t a, uint64_t b, bool adds) {
            ptx::wgmma(products[i % kKBlocks], a, b, adds);
          });
      ptx::wgmma_commit_group();
      if ((i + 1) % kKBlocks == 0) ahead.advance();
    };
#pragma unroll
    for (int i = 0; i < kKBlocks; ++i) issue(i);
    Factors factors[kRunKBlocks];
#pragma unroll
    for (int i = 0; i < kRunKBlocks; ++i) factors[i] = factors_at(i);
#pragma unroll
    for (int i = 0; i < kRunKBlocks; ++i) {
      i + 1 < kRunKBlocks ? ptx::wgmma_wait_group<1>() : ptx::wgmma_wait_group();
      if ((i + 1) % kKBlocks == 0) {
        release(pipeline.empty());
        pipeline.advance();
      }
      promote(sums, products[i % kKBlocks], factors[i]);
      if (i + kKBlocks < kRunKBlocks) issue(i + kKBlocks);
    }
  }

  static __device__ __forceinline__ void promote(Fragment& sums, Fragment& product,
                                                 const Factors& factors) {
    ptx::fence_operand(product);
    const int first_scales_columns = kScaleRows - first_column<Geometry>() % kScaleRows;
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) {
      const bool is_first = kScaleRows % Geometry::kColumns == 0 ||
                            2 * i / kColumnGroup * kColumnGroup < first_scales_columns;
      const float2 own = is_first ? factors.first : factors.second;
      sums.values[i] = fmaf(i % 4 < 2 ? own.x : own.y, product.values[i], sums.values[i]);
    }
  }
};

}  // namespace ragtile::gpu::sm90::single_wave
