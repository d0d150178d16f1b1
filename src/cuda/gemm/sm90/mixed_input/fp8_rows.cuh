// Block FP8 rows by weights that have a scale for each row and k block. Each k block's partial
// product is promoted to FP32, by the product of two scales.
#pragma once

#include "cuda/gemm/folded_decoder.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"
#include "cuda/gemm/weight_decoders.cuh"

namespace ragtile::gpu::sm90 {

// How a thread gets the E4M3 fragments of one of its products.
template <class Format>
class Fp8Fragments;

template <>
class Fp8Fragments<formats::Fp8_1x128> {
 public:
  using Tables = NoTables;

  struct WeightScales {
    float scale;
  };

  __device__ Fp8Fragments(const Tables&, bool) {}

  static __device__ __forceinline__ void load(const auto& stage, const OwnWeights& own, int product,
                                              const WeightScales (&)[2],
                                              ptx::KBlockFragments& fragments) {
    // Each lane gives ldmatrix the address of a row of some other thread.
    const uint32_t lane = ptx::lane();
    const OwnWeights other{own.n_subtile, own.first + (lane % 8 - lane / 4) * kColumnsEach};
    const uint32_t address = ptx::shared_address(stage.b[own.n_subtile]) +
                             ptx::swizzled(other.row(2 * product + lane / 8 % 2), lane / 16);
#pragma unroll
    for (int mma = 0; mma < sizeof fragments / sizeof fragments[0]; ++mma)
      fragments[mma] = ptx::ldmatrix_x4(address ^ mma * ptx::kWgmmaKBytes);  // ^ is the swizzle's +
  }
};

template <>
class Fp8Fragments<formats::Mxfp4> : FoldedDecoder {
 public:
  using Tables = FoldTables;

  struct WeightScales : FoldedScales {
    static __device__ __forceinline__ WeightScales of(const uint32_t* codes, int k_block) {
      return {FoldedScales::of(codes[k_block])};
    }
  };

  using FoldedDecoder::FoldedDecoder;

  __device__ __forceinline__ void load(const auto& stage, const OwnWeights& own, int product,
                                       const WeightScales (&scales)[2],
                                       ptx::KBlockFragments& fragments) const {
    decode([&](int half, int block) { return own.codes(stage, 2 * product + half, block); },
           {scales[0], scales[1]}, fragments);
  }
};

template <class Format>
struct Fp8RowOperands {
  using WeightFormat = Format;
  using Geometry = MixedInputGeometry<formats::Fp8_1x128, Format>;
  using Stage = MixedInputStage<Geometry>;
  using Decoder = Fp8Fragments<Format>;
  using Tables = typename Decoder::Tables;
  using WeightScales = typename Decoder::WeightScales;

  static constexpr float kShrunkBy = 1;

  struct alignas(float4) Scales {
    WeightScales b[kNSubtiles][Geometry::kSubtileColumns];
    float a[kTileRows];

    // The weights' scales lie in the order in which a thread takes its rows.
    static __device__ uint32_t index_in_b(uint32_t row) { return row ^ swaps_rows(row); }

    // Among 16 rows, a thread has 2c, 2c + 1, 2c + 8 and 2c + 9, so those lie side by side.
    static constexpr __device__ uint32_t index_in_a(uint32_t row) {
      return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    }
  };

  static __device__ Decoder make_decoder(const Tables& tables, bool high_first) {
    return {tables, high_first};
  }

  template <int kRows>
  class KBlock {
    using Fragment = ptx::Fragment<kRows>;

    // Whether registers are left to decode one product's weights while the other's are multiplied.
    static constexpr bool kDecodesAhead = kRows < kTileRows;

   public:
    __device__ KBlock(const Decoder& decoder, const OwnWeights& own)
        : decoder_(decoder), own_(own) {}

    __device__ __forceinline__ void begin(const Stage& stage, const Scales& scales) {
      if constexpr (kDecodesAhead) {
        read_scales(scales, 0);
        decode(stage, 0);
      }
    }

    __device__ __forceinline__ void issue(TransposedAccumulator<kRows>& accumulator,
                                          const Stage& stage, const Scales& scales) {
      if constexpr (!kDecodesAhead) {
        read_scales(scales, 0);
        decode(stage, 0);
      }
      ptx::wgmma_k_block(product_, fragments_[0], ptx::MatrixDescriptor(stage.a));
      read_scales(scales, 1);
      if constexpr (kDecodesAhead) decode(stage, 1);
      promote(accumulator, scales, 0);
      if constexpr (!kDecodesAhead) decode(stage, 1);
      ptx::wgmma_k_block(product_, fragments_[1], ptx::MatrixDescriptor(stage.a));
    }

    __device__ __forceinline__ void finish(TransposedAccumulator<kRows>& accumulator,
                                           const Scales& scales) {
      promote(accumulator, scales, 1);
    }

   private:
    __device__ __forceinline__ void read_scales(const Scales& scales, int product) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        weight_scales_[product][half] = scales.b[own_.n_subtile][own_.first + 2 * product + half];
    }

    __device__ __forceinline__ void decode(const Stage& stage, int product) {
      decoder_.load(stage, own_, product, weight_scales_[product], fragments_[product]);
    }

    __device__ __forceinline__ void promote(TransposedAccumulator<kRows>& accumulator,
                                            const Scales& scales, int product) {
      const auto* const own =
          reinterpret_cast<const float4*>(scales.a) + ptx::lane() % ptx::kRowLanes;
      float4 next = own[0];
      ptx::wgmma_wait_group();
      ptx::fence_operand(product_);
#pragma unroll
      for (int first = 0; first < Fragment::kSize; first += 8) {
        const float row_scales[] = {next.x, next.y, next.z, next.w};
        if (first + 8 < Fragment::kSize) next = own[(first / 8 + 1) * ptx::kRowLanes];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float factor =
              row_scales[i / 4 * 2 + i % 2] * weight_scales_[product][i / 2 % 2].scale;
          float& sum = accumulator[product].values[first + i];
          sum = fmaf(factor, product_.values[first + i], sum);
        }
      }
    }

    const Decoder& decoder_;
    const OwnWeights& own_;
    WeightScales weight_scales_[kProducts][2] = {};
    ptx::KBlockFragments fragments_[kProducts] = {};
    Fragment product_ = {};
  };
};

}  // namespace ragtile::gpu::sm90
