// The weights that the streaming kernel multiplies by block FP8 rows. Each kind says how its scales
// are loaded, and starts the wgmmas of a stage.
#pragma once

#include "cuda/gemm/decoders/to_e4m3.cuh"
#include "cuda/gemm/sm90/streaming/record_loader.cuh"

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
        const float* first = view.at<float>(at.chunk.matrix, row / Format::kBlockRows, 0);
#pragma unroll
        for (int i = 0; i < kKBlocks; ++i) {
          const int k_block = min(at.index * kKBlocks + i, view.columns - 1);
          ptx::cp_async(&scales[i][column + ptx::lane()], first + k_block * view.column_stride);
        }
      }
      return {};
    }

    static __device__ __forceinline__ void finish(const StreamingGemm&, const StageCoordinate&,
                                                  Pending, Scales&) {}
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

// A warp's weights for one k block of a stage.
template <class Decoder>
struct DecodedKBlock {
  KBlockScales<Decoder> scales[2];
  ptx::KBlockFragments fragments;

  __device__ __forceinline__ void decode(const Decoder& decoder, const auto& stage,
                                         const auto& staged, int index) {
#pragma unroll
    for (int half = 0; half < 2; ++half) scales[half] = k_block_of(staged[own_column(half)], index);
    const auto codes_at = [&](int half, int block, uint32_t byte) {
      return stage.b[0].bytes + half * sizeof(Box<8>) +
             ptx::swizzled(own_column(), index * (kBlockK / ptx::kMmaKBytes) + block) + byte;
    };
    decoder.decode(nullptr, codes_at, scales, fragments);
  }
};

// These are decoded to E4M3 in registers.
template <class Format>
class DecodedWeights {
  using Decoder = gpu::Decoder<formats::Fp8_1x128, Format>;

 public:
  using Tables = typename Decoder::Tables;
  using ScaleLoader = RecordLoader<Decoder, kKBlocks * kBlockK>;
  using Scales = typename ScaleLoader::Scales;

  static constexpr int kBoxes = 1;
  static constexpr bool kReadsStageByLoads = true;
  static constexpr bool kIsPerChannel = false;
  static constexpr float kNoBias = 0;

  __device__ DecodedWeights(const Tables& tables, bool high_first) : decoder_(tables, high_first) {}

  static __device__ float scale(const Scales& scales, int k_block, uint32_t column) {
    return scales[column].each[k_block].scale;
  }

  template <class Product>
  __device__ __forceinline__ void issue_wgmmas(Product (&products)[kKBlocks], const auto& stage,
                                               const Scales& scales) const {
#pragma unroll
    for (int i = 0; i < kKBlocks; ++i) {
      DecodedKBlock<Decoder> k_block;
      k_block.decode(decoder_, stage, scales, i);
      ptx::wgmma_k_block(products[i], k_block.fragments,
                         ptx::MatrixDescriptor(stage.a).after(i, sizeof stage.a[0]));
    }
  }

 private:
  Decoder decoder_;
};

}  // namespace ragtile::gpu::sm90::streaming
