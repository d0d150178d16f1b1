// Block FP8 rows for the streaming kernel, by any of the weights in fp8_weights.cuh.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/gemm/sm90/streaming/fp8_weights.cuh"

namespace ragtile::gpu::sm90::streaming {

// What a lane quantizes of a row in one stage.
constexpr int kRowPartLength = 16;
constexpr int kRowPartLanes = kKBlocks * kBlockK / kRowPartLength;
using RowPart = Vector<formats::BFloat16, kRowPartLength>;

// Fills a stage from BF16 rows. All lanes call `encode(part, row, k)` together, where `k` counts
// within the stage. The next rows are loaded meanwhile.
__device__ __forceinline__ void quantize_rows(const View& a, const StageCoordinate& at, auto& stage,
                                              auto encode) {
  constexpr int kRowsAtOnce = kWarpThreads / kRowPartLanes;
  const uint32_t k = ptx::lane() % kRowPartLanes * kRowPartLength;
  const auto load = [&](int row) {
    RowPart part;
    const uint32_t source = row < at.chunk.rows.count ? at.chunk.rows.numbers[row] : kNoRow;
    part.load(a.with_dense_rows(), {0, source, at.index * kKBlocks * kBlockK + k});
    return part;
  };
  RowPart next = load(ptx::lane() / kRowPartLanes);
#pragma unroll 1
  for (int first = 0; first < at.chunk.rows.count; first += kRowsAtOnce) {
    const int row = first + ptx::lane() / kRowPartLanes;
    const RowPart part = next;
    next = load(row + kRowsAtOnce);
    encode(part, row, k)
        .store_whole(stage.a[k / kBlockK].bytes + ptx::swizzled(row, k % kBlockK / kRowPartLength));
  }
  ptx::fence_proxy_async();
}

template <class GeometryType, class Weights>
struct Fp8RowOperands {
  using Geometry = GeometryType;
  using Number = formats::E4M3;
  using Accumulator = streaming::Accumulator<Geometry>;
  using Tables = typename Weights::Tables;
  using WeightScaleLoader = typename Weights::ScaleLoader;

  static constexpr bool kReadsStageByLoads = Weights::kReadsStageByLoads;
  static constexpr bool kHasGlobalScale = false;
  static constexpr float kNoBias = Weights::kNoBias;
  static constexpr int kStageK = kKBlocks * kBlockK;
  static_assert(kTileColumns == kSubtileRows, "the weights are wgmma's M");

  using Stage = StageBoxes<Geometry, Weights::kBoxes, kKBlocks>;

  struct alignas(16) Scales {
    float a[kKBlocks][Geometry::kRows];
    typename Weights::Scales b;
  };

  struct RowLoader {
    static __device__ __forceinline__ void load(const StreamingGemm& problem,
                                                const StageCoordinate& at, Stage& stage,
                                                Scales& scales) {
      if (!problem.a_scales.present()) {
        return quantize_rows(problem.a, at, stage, [&](const RowPart& part, int row, uint32_t k) {
          const auto [codes, scale] = quantize_in_teams(part);
          if (k % kBlockK == 0) scales.a[k / kBlockK][row] = scale;
          return codes;
        });
      }
      gather_unless_brought<Number>(problem, at, stage.a);
      const int own = ptx::lane() % kKBlocks;
      const int k_block = min(at.index * kKBlocks + own, problem.a_scales.columns - 1);
#pragma unroll 1
      for (int row = ptx::lane() / kKBlocks; row < at.chunk.rows.count;
           row += kWarpThreads / kKBlocks) {
        ptx::cp_async(&scales.a[own][row],
                      problem.a_scales.at<float>(0, at.chunk.rows.numbers[row], k_block));
      }
    }
  };

  class Consumer {
   public:
    __device__ Consumer(const StreamingGemm& problem, const Tables& tables)
        : weights_(tables, problem.weights.high_first),
          k_blocks_(ceil_div(problem.weights.columns, kBlockK)) {}

    // Each k block has a partial product of its own, so their wgmmas overlap.
    __device__ __forceinline__ void multiply(Accumulator& accumulator, const StageCoordinate& at,
                                             const Stage& stage, const Scales& scales) const {
      Accumulator products[kKBlocks];
      weights_.issue_wgmmas(products, stage, scales.b);
      const auto weight_scale = [&](int k_block, int j) {
        return Weights::scale(scales.b, k_block, own_column(j / 2 % 2));
      };
      float factors[kKBlocks][Accumulator::kSize];
#pragma unroll
      for (int i = 0; i < kKBlocks; ++i) {
#pragma unroll
        for (int j = 0; j < Accumulator::kSize; ++j) {
          factors[i][j] = scales.a[i][Accumulator::column_in_row(j / 4 * 2 + j % 2, ptx::lane())] *
                          (Weights::kIsPerChannel ? 1 : weight_scale(i, j));
        }
      }
      ptx::wgmma_wait_group();
#pragma unroll
      for (int i = 0; i < kKBlocks; ++i) {
        ptx::fence_operand(products[i]);
        if (i > 0 && at.index * kKBlocks + i >= k_blocks_) continue;
#pragma unroll
        for (int j = 0; j < Accumulator::kSize; ++j) {
          accumulator.values[j] = fmaf(factors[i][j], products[i].values[j], accumulator.values[j]);
        }
      }
      if (Weights::kIsPerChannel && (at.index + 1) * kKBlocks >= k_blocks_) {
#pragma unroll
        for (int j = 0; j < Accumulator::kSize; ++j)
          accumulator.values[j] = __fmul_rn(accumulator.values[j], weight_scale(0, j));
      }
    }

   private:
    Weights weights_;
    int k_blocks_;
  };

  static __device__ __forceinline__ float output_scale(const StreamingGemm&, int32_t, uint32_t) {
    return 1;
  }
};

}  // namespace ragtile::gpu::sm90::streaming
