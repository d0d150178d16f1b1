// FP8 rows that have one scale each, for the streaming kernel, by 4-bit weights.
#pragma once

#include "cuda/gemm/sm90/running_scales.cuh"
#include "cuda/gemm/sm90/streaming/fp8_rows.cuh"

namespace ragtile::gpu::sm90::streaming {

template <class GeometryType, class Format>
struct TokenRowOperands {
  using Geometry = GeometryType;
  using Number = formats::E4M3;
  using Accumulator = streaming::Accumulator<Geometry>;
  using Decoder = gpu::Decoder<formats::Fp8PerToken, Format>;
  using Tables = typename Decoder::Tables;

  static constexpr bool kReadsStageByLoads = true;
  static constexpr bool kHasGlobalScale = Format::kHasGlobalScale;
  static constexpr float kNoBias = 0;
  static constexpr int kStageK = kKBlocks * kBlockK;

  using Stage = StageBoxes<Geometry, 1, kKBlocks>;
  using WeightScaleLoader = ScaleLoader<Decoder, kStageK>;

  struct alignas(16) Scales {
    float a[Geometry::kRows];  // only in a tile's last stage
    StagedScales<Decoder, kStageK> b[kTileColumns];
  };

  class RowLoader {
   public:
    __device__ __forceinline__ void load(const StreamingGemm& problem, const StageCoordinate& at,
                                         Stage& stage, Scales& scales) {
      const RowList& rows = at.chunk.rows;
      if (problem.a_scales.present()) {
        gather_unless_brought<Number>(problem, at, stage.a);
        if (is_last(problem, at) && ptx::laneid() < rows.count)
          ptx::cp_async(&scales.a[ptx::laneid()],
                        problem.a_scales.at<float>(0, rows.numbers[ptx::laneid()], 0));
        return;
      }
      if (amax_ == kUnknown) find_amax(problem.a.with_dense_rows(), rows);
      quantize_rows(problem.a, at, stage, [&](const RowPart& part, int row, uint32_t) {
        const BlockEncoder encoder(float_of(__shfl_sync(kAllLanes, amax_, row)));
        if (ptx::laneid() % kRowPartLanes == 0) scales.a[row] = encoder.scale().value();
        float values[kRowPartLength];
        part.unpack(values);
        return encoder.encode(values);
      });
    }

   private:
    __device__ __forceinline__ void find_amax(const View& a, const RowList& rows) {
      constexpr int kStep = kWarpThreads * kRowPartLength;
      constexpr int kInFlight = 4;
      amax_ = 0;
#pragma unroll 1
      for (int row = 0; row < rows.count; ++row) {
        const uint32_t number = rows.numbers[row];
        uint32_t amax = 0;
#pragma unroll 1
        for (uint32_t first = 0; first < a.columns; first += kInFlight * kStep) {
          RowPart parts[kInFlight];
#pragma unroll
          for (int i = 0; i < kInFlight; ++i)
            parts[i].load(a, {0, number, first + i * kStep + ptx::laneid() * kRowPartLength});
#pragma unroll
          for (const RowPart& part : parts) amax = max(amax, part.amax_bits());
        }
        amax = __reduce_max_sync(kAllLanes, amax);
        if (row == ptx::laneid()) amax_ = amax;
      }
    }

    static constexpr uint32_t kUnknown = ~0U;

    uint32_t amax_ = kUnknown;  // lane i has that of row i
  };

  static __device__ __forceinline__ float output_scale(const StreamingGemm& problem, int32_t expert,
                                                       uint32_t row) {
    return problem.weights.context<Format>(expert, row).global_scale * Decoder::kShrunkBy;
  }

  class Consumer {
   public:
    __device__ Consumer(const StreamingGemm& problem, const Tables& tables)
        : problem_(problem), decoder_(tables, problem.weights.high_first) {}

    __device__ __forceinline__ void multiply(Accumulator& sums, const StageCoordinate& at,
                                             const Stage& stage, const Scales& scales) {
      if (at.index == 0) running_ = {};
      DecodedKBlock<Decoder> k_blocks[kKBlocks];
      const auto issue = [&](int i) {
        running_.follow(k_blocks[i].scales, &sums);
        ptx::wgmma_k_block(sums, k_blocks[i].fragments, ptx::MatrixDescriptor(&stage.a[i]), true);
      };
      k_blocks[0].decode(decoder_, stage, scales.b, 0);
      issue(0);
      k_blocks[1].decode(decoder_, stage, scales.b, 1);
      ptx::wgmma_wait_group();
      // Even a product of zeros would truncate the sums, and the grouped kernel has none.
      if (at.index * kStageK + kBlockK < problem_.weights.columns) {
        issue(1);
        ptx::wgmma_wait_group();
      }
      ptx::fence_operand(sums);
      if (!is_last(problem_, at)) return;
      running_.apply(&sums, [&](int index) {
        return scales.a[Accumulator::column_in_row(index, ptx::laneid())];
      });
    }

   private:
    const StreamingGemm& problem_;
    Decoder decoder_;
    RunningScales<Decoder, 1> running_;
  };

 private:
  static __device__ bool is_last(const StreamingGemm& problem, const StageCoordinate& at) {
    return (at.index + 1) * kStageK >= problem.weights.columns;
  }
};

}  // namespace ragtile::gpu::sm90::streaming
