// BF16 rows, by weights that are decoded to BF16.
#pragma once

#include "cuda/gemm/decoders/to_bf16.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"

namespace ragtile::gpu::sm90 {

template <class Format>
struct Bf16RowOperands {
  using Geometry = MixedInputGeometry<formats::BFloat16, Format>;
  using Stage = MixedInputStage<Geometry>;
  using Decoder = gpu::Decoder<formats::BFloat16, Format>;
  using OwnWeights = sm90::OwnWeights<2>;
  using WeightScales = StagedScales<Decoder, Geometry::kBlockK>;

  struct Scales {
    WeightScales b[kNSubtiles][Geometry::kSubtileColumns];

    static __device__ uint32_t index_in_b(uint32_t row) { return row; }
  };

  // No wgmma is waited for until the next chunk, which is 16 bytes of each row, has been decoded.
  template <int kRows>
  class KBlock {
    static constexpr int kChunks = Geometry::kWeightRowBytes / sizeof(uint4);

    using Decoded = uint2[Decoder::kMmas][kColumnsEach];

   public:
    __device__ KBlock(const Decoder& decoder, const OwnWeights& own)
        : decoder_(decoder), own_(own) {}

    __device__ __forceinline__ void begin(const Stage& stage, const Scales& scales) {
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) scales_[i] = scales.b[own_.n_subtile][own_.row(i)];
      decode(stage, 0, first_);
    }

    __device__ __forceinline__ void issue(TransposedAccumulator<kRows>& accumulator,
                                          const Stage& stage, const Scales&) const {
      issue_wgmmas(accumulator, stage, first_, 0);
#pragma unroll
      for (int chunk = 1; chunk < kChunks; ++chunk) {
        Decoded next;
        decode(stage, chunk, next);
        issue_wgmmas(accumulator, stage, next, chunk);
      }
      ptx::wgmma_wait_group<kChunks - 1>();
    }

    static __device__ __forceinline__ void finish(TransposedAccumulator<kRows>&, const Scales&,
                                                  bool) {
      ptx::wgmma_wait_group();
    }

   private:
    __device__ __forceinline__ void decode(const Stage& stage, int chunk, Decoded& decoded) const {
#pragma unroll
      for (int mma = 0; mma < Decoder::kMmas; ++mma) {
#pragma unroll
        for (int i = 0; i < kColumnsEach; ++i) {
          decoded[mma][i] = decoder_.decode(*own_.codes<uint4>(stage, i, chunk),
                                            chunk * Decoder::kMmas + mma, scales_[i]);
        }
      }
    }

    static __device__ __forceinline__ void issue_wgmmas(TransposedAccumulator<kRows>& accumulator,
                                                        const Stage& stage, const Decoded& decoded,
                                                        int chunk) {
      ptx::wgmma_fence();
#pragma unroll
      for (int mma = 0; mma < Decoder::kMmas; ++mma) {
        const int byte = (chunk * Decoder::kMmas + mma) * ptx::kWgmmaKBytes;
        const ptx::MatrixDescriptor rows = ptx::MatrixDescriptor(stage.a).after(
            byte / kSharedRowBytes, kTileRows * kSharedRowBytes);
#pragma unroll
        for (int product = 0; product < kProducts; ++product) {
          const uint2 first = decoded[mma][2 * product];
          const uint2 second = decoded[mma][2 * product + 1];
          ptx::wgmma_bf16(accumulator[product], {first.x, second.x, first.y, second.y},
                          rows.descriptor(byte % kSharedRowBytes));
        }
      }
      ptx::wgmma_commit_group();
    }

    const Decoder& decoder_;
    const OwnWeights& own_;
    WeightScales scales_[kColumnsEach] = {};
    Decoded first_ = {};
  };
};

}  // namespace ragtile::gpu::sm90
