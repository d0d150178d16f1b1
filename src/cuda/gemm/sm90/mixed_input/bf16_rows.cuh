// BF16 rows by microscaled weights. The scales go into the decoded weights, so the tensor cores
// can accumulate over all of K.
#pragma once

#include "cuda/gemm/sm90/mixed_input/storage.cuh"
#include "cuda/gemm/weight_decoders.cuh"

namespace ragtile::gpu::sm90 {

template <class Format>
struct Bf16RowOperands {
  using WeightFormat = Format;
  using Geometry = MixedInputGeometry<formats::BFloat16, Format>;
  using Stage = MixedInputStage<Geometry>;
  using Decoder = gpu::Decoder<typename Format::Element>;
  using Tables = NoTables;
  using OwnWeights = sm90::OwnWeights<2>;

  static constexpr float kShrunkBy = Decoder::kShrunkBy;
  static constexpr int kPairs = Geometry::kBlockK / Format::kBlockColumns / 2;

  // One weight row's scales for one k block, in BF16.
  struct WeightScales {
    alignas(kPairs * sizeof(uint32_t)) uint32_t pairs[kPairs];

    static __device__ __forceinline__ WeightScales of(const uint32_t* codes, int k_block) {
      WeightScales scales;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int pair = k_block * kPairs + i;
        scales.pairs[i] = decode_pair(typename Format::Scale{}, codes[pair / 2], pair % 2);
      }
      return scales;
    }
  };

  struct Scales {
    WeightScales b[kNSubtiles][Geometry::kSubtileColumns];

    static __device__ uint32_t index_in_b(uint32_t row) { return row; }
  };

  static __device__ Decoder make_decoder(const Tables&, bool high_first) {
    return Decoder(high_first);
  }

  // No wgmma is waited for until the next chunk, which is 16 bytes of each row, has been decoded.
  template <int kRows>
  class KBlock {
    static constexpr int kChunks = Geometry::kWeightRowBytes / sizeof(uint4);
    static constexpr int kWgmmaK = ptx::kWgmmaKBytes / sizeof(formats::BFloat16);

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

    static __device__ __forceinline__ void finish(TransposedAccumulator<kRows>&, const Scales&) {
      ptx::wgmma_wait_group();
    }

   private:
    __device__ __forceinline__ void decode(const Stage& stage, int chunk, Decoded& decoded) const {
#pragma unroll
      for (int mma = 0; mma < Decoder::kMmas; ++mma) {
        const int block = (chunk * Decoder::kMmas + mma) * kWgmmaK / Format::kBlockColumns;
#pragma unroll
        for (int i = 0; i < kColumnsEach; ++i) {
          const uint32_t scale = ptx::repeat_half(scales_[i].pairs[block / 2], block % 2);
          decoded[mma][i] = decoder_.decode(*own_.codes<uint4>(stage, i, chunk), mma, scale);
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
