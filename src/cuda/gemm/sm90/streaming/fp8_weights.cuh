// The weights that the streaming kernel multiplies by block FP8 rows. Each kind says how its scales
// are loaded, and starts the wgmmas of a stage.
#pragma once

#include "cuda/gemm/folded_decoder.cuh"
#include "cuda/gemm/sm90/streaming/mixed_input_scales.cuh"

namespace ragtile::gpu::sm90::streaming {

constexpr int kKBlocks = 2;  // in a stage

// wgmma reads these from shared memory.
template <class Format>
class E4M3Weights {
 public:
  using Tables = NoTables;
  using Scales = float[kKBlocks][kTileColumns];

  static constexpr int kBoxes = kKBlocks;
  static constexpr bool kReadsStageByLoads = false;
  static constexpr bool kIsPerChannel = false;
  static constexpr float kNoBias = Format::kBlockRows > 1 ? -0.0F : 0.0F;

  // Each column gets its own copy of its scale, since a tile may span several blocks.
  struct ScaleLoader {
    struct Pending {};

    explicit ScaleLoader(const StreamingGemm&) {}

    __device__ __forceinline__ Pending start(const StreamingGemm& problem,
                                             const StageCoordinate& at, Scales& scales) const {
      const View& view = problem.weights.scales;
#pragma unroll
      for (int column = 0; column < kTileColumns; column += kWarpThreads) {
        const uint32_t row = weight_row(problem, at.column + column + ptx::lane());
        const float* first = view.at<float>(at.chunk.expert, row / Format::kBlockRows, 0);
#pragma unroll
        for (int i = 0; i < kKBlocks; ++i) {
          const int k_block = min(at.index * kKBlocks + i, view.columns - 1);
          ptx::cp_async(&scales[i][column + ptx::lane()], first + k_block * view.column_stride);
        }
      }
      return {};
    }

    static __device__ __forceinline__ void finish(Pending, Scales&) {}
  };

  __device__ E4M3Weights(const Tables&, bool) {}

  static __device__ float scale(const Scales& scales, int k_block, uint32_t column) {
    return scales[k_block][column];
  }

  template <class Product>
  static __device__ __forceinline__ void issue_wgmmas(Product (&products)[kKBlocks],
                                                      const auto& stage, const Scales&) {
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
  }
};

// Their scale is applied after the sum, as it is in the grouped block FP8 kernel.
struct PerChannelWeights : E4M3Weights<formats::Fp8_1x128> {
  static constexpr bool kIsPerChannel = true;
  static constexpr float kNoBias = -0.0F;

  using E4M3Weights::E4M3Weights;
};

// MXFP4, which is folded into E4M3 in registers.
class FoldedWeights : FoldedDecoder {
  using CodeLoader =
      MicroscaleCodeLoader<formats::Mxfp4, kKBlocks * formats::FoldedMxfp4::kBlocks / 2>;

 public:
  using Tables = FoldTables;
  using Scales = FoldedScales[kTileColumns][kKBlocks];

  static constexpr int kBoxes = 1;
  static constexpr bool kReadsStageByLoads = true;
  static constexpr bool kIsPerChannel = false;
  static constexpr float kNoBias = 0;

  struct ScaleLoader : CodeLoader {
    using CodeLoader::CodeLoader;

    // Two lanes hold the halves of a row's k block. Of each two rows, each lane folds one.
    static __device__ __forceinline__ void finish(const Pending& pending, Scales& scales) {
      const bool is_second = own_pair() % 2 != 0;
#pragma unroll
      for (int i = 0; i < kLoads; i += 2) {
        const uint32_t own = ptx::prmt(pending.codes[i][0], pending.codes[i + 1][0], 0x5410);
        const uint32_t other = __shfl_xor_sync(kAllLanes, own, 1);
        scales[(i + is_second) * kRowsAtOnce + own_row()][own_pair() / 2] =
            FoldedScales::of(ptx::prmt(own, other, is_second ? 0x3276 : 0x5410));
      }
    }
  };

  using FoldedDecoder::FoldedDecoder;

  static __device__ float scale(const Scales& scales, int k_block, uint32_t column) {
    return scales[column][k_block].scale;
  }

  template <class Product>
  __device__ __forceinline__ void issue_wgmmas(Product (&products)[kKBlocks], const auto& stage,
                                               const Scales& scales) const {
#pragma unroll
    for (int i = 0; i < kKBlocks; ++i) {
      const auto codes_at = [&](int half, int block, uint32_t byte) {
        return stage.b[0].bytes + half * sizeof(Box<8>) +
               ptx::swizzled(own_column(), i * formats::FoldedMxfp4::kBlocks + block) + byte;
      };
      ptx::KBlockFragments fragments;
      decode(codes_at, {scales[own_column(0)][i], scales[own_column(1)][i]}, fragments);
      ptx::wgmma_k_block(products[i], fragments,
                         ptx::MatrixDescriptor(stage.a).after(i, sizeof stage.a[0]));
    }
  }
};

}  // namespace ragtile::gpu::sm90::streaming
