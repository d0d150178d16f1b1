// BF16 rows for the streaming kernel. Decoding sets its pace, so it multiplies by mma.sync, which
// overlaps the decoding with no fence and no wait for other warps.
#pragma once

#include "cuda/gemm/decoders/to_bf16.cuh"
#include "cuda/gemm/sm90/streaming/record_loader.cuh"

namespace ragtile::gpu::sm90::streaming {

template <class GeometryType, class Format>
struct Bf16RowOperands {
  using Geometry = GeometryType;
  using Number = formats::BFloat16;
  using Decoder = gpu::Decoder<Number, Format>;

  static constexpr bool kReadsStageByLoads = true;
  static constexpr bool kHasGlobalScale = Format::kHasGlobalScale;
  static constexpr float kNoBias = 0;
  // One box of plain weights would be too little work for a stage.
  static constexpr int kWeightBoxes = HasNoScales<Decoder> ? 2 : 1;
  static constexpr int kStageK = formats::elements_in<Format>(kWeightBoxes * kSharedRowBytes);

  using Stage = StageBoxes<Geometry, kWeightBoxes, kStageK * sizeof(Number) / kSharedRowBytes>;
  using RowScales = StagedScales<Decoder, kStageK>;
  using WeightScaleLoader = ScaleLoader<Decoder, kStageK>;
  using Tables = typename Decoder::Tables;

  struct Scales {
    RowScales b[kTileColumns];
  };

  struct RowLoader {
    static __device__ __forceinline__ void load(const StreamingGemm& problem,
                                                const StageCoordinate& at, Stage& stage, Scales&) {
      gather_unless_brought<Number>(problem, at, stage.a);
    }
  };

  static __device__ __forceinline__ float output_scale(const StreamingGemm& problem, int32_t expert,
                                                       uint32_t row) {
    return problem.weights.context<Format>(expert, row).global_scale * Decoder::kShrunkBy;
  }

  class Consumer {
    static constexpr int kMmaK = Decoder::kMmaK;
    static constexpr int kMmaRows = 8;
    static constexpr int kBoxMmas = kSharedRowBytes / sizeof(Number) / kMmaK;
    using OwnScales = RowScales[2];

   public:
    __device__ Consumer(const StreamingGemm& problem, const Tables& tables)
        : decoder_(tables, problem.weights.high_first) {}

    // Uses the narrowest MMAs that cover the chunk.
    template <int kWidth = Geometry::kRows>
    __device__ __forceinline__ void multiply(Accumulator<Geometry>& accumulator,
                                             const StageCoordinate& at, const Stage& stage,
                                             const Scales& scales) const {
      if constexpr (kWidth > kMmaRows) {
        if (at.chunk.rows.count <= kWidth / 2)
          return multiply<kWidth / 2>(accumulator, at, stage, scales);
      }
      const OwnScales own_scales = {scales.b[own_column(0)], scales.b[own_column(1)]};
#pragma unroll
      for (int mma = 0; mma < kStageK / kMmaK; mma += 2) {
        const uint4 first = decode(stage, own_scales, mma);
        const uint4 second = decode(stage, own_scales, mma + 1);
        const uint32_t address =
            ptx::shared_address(&stage.a[mma / kBoxMmas]) +
            ptx::swizzled(ptx::lane() % kMmaRows, mma % kBoxMmas * 2 + ptx::lane() / kMmaRows);
#pragma unroll
        for (int row = 0; row < kWidth; row += kMmaRows) {
          const uint4 rows = ptx::ldmatrix_x4(address + row * kSharedRowBytes);
          ptx::mma_bf16(&accumulator.values[row / 2], first, {rows.x, rows.y});
          ptx::mma_bf16(&accumulator.values[row / 2], second, {rows.z, rows.w});
        }
      }
    }

   private:
    [[nodiscard]] __device__ __forceinline__ uint4 decode(const Stage& stage,
                                                          const OwnScales& scales, int mma) const {
      const auto matrices_at = [&](int mma) {
        const uint32_t row = threadIdx.x / kWarpThreads * ptx::kMmaM + ptx::lane() % ptx::kMmaM;
        return ptx::shared_address(&stage.b[mma / kBoxMmas]) +
               ptx::swizzled(row, mma % kBoxMmas * 2 + ptx::lane() / ptx::kMmaM);
      };
      const auto codes_at = [&](int half, int piece) {
        return *reinterpret_cast<const uint4*>(
            stage.b[0].bytes + ptx::swizzled(own_column(), piece) + half * sizeof(Box<8>));
      };
      return decoder_.fragment(mma, matrices_at, codes_at,
                               [&](int half) -> auto& { return scales[half]; });
    }

    Decoder decoder_;
  };
};

}  // namespace ragtile::gpu::sm90::streaming
