// Block FP8 for the streaming kernel. wgmma reads both operands from shared memory.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/gemm/sm90/streaming/operands.cuh"

namespace ragtile::gpu::sm90::streaming {

template <class GeometryType>
struct BlockFp8Operands {
  using Geometry = GeometryType;
  using Number = formats::E4M3;
  using Accumulator = streaming::Accumulator<Geometry>;

  static constexpr bool kReadsStageByLoads = false;
  static constexpr float kNoBias = -0.0F;
  static constexpr int kKBlocks = 2;  // in a stage
  static constexpr int kStageK = kKBlocks * kBlockK;
  static_assert(kTileColumns == kSubtileRows, "the weights are wgmma's M");

  using Stage = StageBoxes<Geometry, kKBlocks, kKBlocks>;

  struct alignas(16) Scales {
    float a[kKBlocks][Geometry::kRows];
    float b[kKBlocks][kTileColumns];
  };

  // Each column gets its own copy of its scale, since a tile may span several blocks.
  struct WeightScaleLoader {
    struct Pending {};

    explicit WeightScaleLoader(const StreamingGemm&) {}

    __device__ __forceinline__ Pending start(const StreamingGemm& problem,
                                             const StageCoordinate& at, Scales& scales) const {
      const View& view = problem.weights.scales;
#pragma unroll
      for (int column = 0; column < kTileColumns; column += kWarpThreads) {
        const uint32_t row = weight_row(problem, at.column + column + ptx::lane());
        const float* first =
            view.at<float>(at.chunk.expert, row / formats::Fp8_128x128::kBlockRows, 0);
#pragma unroll
        for (int i = 0; i < kKBlocks; ++i) {
          const int k_block = min(at.index * kKBlocks + i, view.columns - 1);
          ptx::cp_async(&scales.b[i][column + ptx::lane()], first + k_block * view.column_stride);
        }
      }
      return {};
    }

    static __device__ __forceinline__ void finish(Pending, Scales&) {}
  };

  static __device__ __forceinline__ void load_rows(const StreamingGemm& problem,
                                                   const StageCoordinate& at, Stage& stage,
                                                   Scales& scales) {
    if (!problem.a_scales.present()) return quantize_rows(problem.a, at, stage, scales);
    gather_unless_dense<Number>(problem, at, stage.a);
    const int own = ptx::lane() % kKBlocks;
    const int k_block = min(at.index * kKBlocks + own, problem.a_scales.columns - 1);
#pragma unroll 1
    for (int row = ptx::lane() / kKBlocks; row < at.chunk.rows.count;
         row += kWarpThreads / kKBlocks) {
      ptx::cp_async(&scales.a[own][row],
                    problem.a_scales.at<float>(0, at.chunk.rows.numbers[row], k_block));
    }
  }

  class Consumer {
   public:
    __device__ explicit Consumer(const StreamingGemm& problem)
        : k_blocks_(problem.weights.scales.columns) {}

    // Each k block has a partial product of its own, so their wgmmas overlap.
    __device__ __forceinline__ void multiply(Accumulator& accumulator, const StageCoordinate& at,
                                             const Stage& stage, const Scales& scales) const {
      Accumulator products[kKBlocks];
      ptx::wgmma_fence();
#pragma unroll
      for (int byte = 0; byte < kBlockK; byte += ptx::kWgmmaKBytes) {
#pragma unroll
        for (int i = 0; i < kKBlocks; ++i) {
          ptx::wgmma(products[i],
                     ptx::MatrixDescriptor(stage.b).after(i, sizeof stage.b[0]).descriptor(byte),
                     ptx::MatrixDescriptor(stage.a).after(i, sizeof stage.a[0]).descriptor(byte),
                     byte > 0);
        }
      }
      ptx::wgmma_commit_group();
      float factors[kKBlocks][Accumulator::kSize];
#pragma unroll
      for (int i = 0; i < kKBlocks; ++i) {
#pragma unroll
        for (int j = 0; j < Accumulator::kSize; ++j) {
          factors[i][j] = scales.a[i][Accumulator::column_in_row(j / 4 * 2 + j % 2, ptx::lane())] *
                          scales.b[i][own_column(j / 2 % 2)];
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
    }

   private:
    int k_blocks_;
  };

  static __device__ __forceinline__ float output_scale(const StreamingGemm&, int32_t) { return 1; }

 private:
  static constexpr int kVectorLength = 16;
  static constexpr int kTeam = kBlockK / kVectorLength;
  static constexpr int kRowLanes = kKBlocks * kTeam;
  static constexpr int kRowsAtOnce = kWarpThreads / kRowLanes;

  // The next rows are loaded while these are quantized.
  static __device__ __forceinline__ void quantize_rows(const View& a, const StageCoordinate& at,
                                                       Stage& stage, Scales& scales) {
    using Input = Vector<formats::BFloat16, kVectorLength>;
    const uint32_t own = ptx::lane() % kRowLanes;
    const auto load = [&](int row) {
      Input input;
      const uint32_t source = row < at.chunk.rows.count ? at.chunk.rows.numbers[row] : kNoRow;
      input.load(a.with_dense_rows(), {0, source, at.index * kStageK + own * kVectorLength});
      return input;
    };
    Input next = load(ptx::lane() / kRowLanes);
#pragma unroll 1
    for (int first = 0; first < at.chunk.rows.count; first += kRowsAtOnce) {
      const int row = first + ptx::lane() / kRowLanes;
      const Input input = next;
      next = load(row + kRowsAtOnce);
      float values[kVectorLength];
      input.unpack(values);
      const BlockEncoder encoder(float_of(team_max<kTeam>(input.amax_bits())));
      encoder.encode(values).store_whole(stage.a[own / kTeam].bytes +
                                         ptx::swizzled(row, own % kTeam));
      if (own % kTeam == 0) scales.a[own / kTeam][row] = encoder.scale().value();
    }
    ptx::fence_proxy_async();
  }
};

}  // namespace ragtile::gpu::sm90::streaming
