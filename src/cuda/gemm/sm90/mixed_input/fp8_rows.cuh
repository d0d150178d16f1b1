// FP8 rows by weights that have a scale for each row and k block.
#pragma once

#include "cuda/gemm/decoders/to_e4m3.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"

namespace ragtile::gpu::sm90 {

template <class Rows, class Format>
struct E4M3Operands {
  using Geometry = MixedInputGeometry<Rows, Format>;
  using Stage = MixedInputStage<Geometry>;
  using Decoder = gpu::Decoder<Rows, Format>;
  using OwnWeights = sm90::OwnWeights<4>;

  static constexpr bool kIsPerToken = formats::IsPerToken<Rows>;

  struct alignas(float4) Scales {
    KBlockScales<Decoder> b[kNSubtiles][Geometry::kSubtileColumns];
    float a[kTileRows];

    // The weights' scales lie in the order in which a thread takes its rows.
    static __device__ uint32_t index_in_b(uint32_t row) { return row ^ OwnWeights::flip_of(row); }

    // Among 16 rows, a thread has 2c, 2c + 1, 2c + 8 and 2c + 9, so those lie side by side.
    static constexpr __device__ uint32_t index_in_a(uint32_t row) {
      return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    }
  };

  // `scales` are those of the product's two rows.
  static __device__ __forceinline__ void decode(const Decoder& decoder, const OwnWeights& own,
                                                const Stage& stage, int product,
                                                const KBlockScales<Decoder>* scales,
                                                ptx::KBlockFragments& fragments) {
    // Each lane gives ldmatrix the address of a row of some other thread.
    const uint32_t lane = ptx::lane();
    const OwnWeights other{own.n_subtile, own.first + (lane % 8 - lane / 4) * kColumnsEach};
    const uint32_t address = ptx::shared_address(stage.b[own.n_subtile]) +
                             ptx::swizzled(other.row(2 * product + lane / 8 % 2), lane / 16);
    decoder.decode(
        [&](int mma) { return address ^ mma * ptx::kWgmmaKBytes; },  // ^ is the swizzle's +
        [&](int half, int block, uint32_t byte) {
          return own.template codes<uint16_t>(stage, 2 * product + half, block, byte);
        },
        scales, fragments);
  }
};

// With block FP8 rows, each k block's partial product is promoted to FP32, by the product of two
// scales.
template <class Format>
struct Fp8RowOperands : E4M3Operands<formats::Fp8_1x128, Format> {
  using Base = E4M3Operands<formats::Fp8_1x128, Format>;
  using typename Base::Decoder;
  using typename Base::OwnWeights;
  using typename Base::Scales;
  using typename Base::Stage;

  template <int kRows>
  class KBlock {
    using Fragment = ptx::Fragment<kRows>;

    // Whether registers are left for both partial products. Then one's weights are decoded while
    // the other is multiplied, and the rows' scales are read once.
    static constexpr bool kOverlaps = kRows < kTileRows;
    static constexpr int kPartials = kOverlaps ? kProducts : 1;

   public:
    __device__ KBlock(const Decoder& decoder, const OwnWeights& own)
        : decoder_(decoder), own_(own) {}

    __device__ __forceinline__ void begin(const Stage& stage, const Scales& scales) {
      if constexpr (kOverlaps) decode(stage, scales, 0);
    }

    __device__ __forceinline__ void issue(TransposedAccumulator<kRows>& accumulator,
                                          const Stage& stage, const Scales& scales) {
      if constexpr (!kOverlaps) decode(stage, scales, 0);
      multiply(stage, 0);
      if constexpr (!kOverlaps) promote(accumulator, scales, 0);
      decode(stage, scales, 1);
      multiply(stage, 1);
      if constexpr (kOverlaps) ptx::wgmma_wait_group<1>();
    }

    __device__ __forceinline__ void finish(TransposedAccumulator<kRows>& accumulator,
                                           const Scales& scales, bool) {
      promote(accumulator, scales, kProducts - kPartials);
    }

   private:
    __device__ __forceinline__ void decode(const Stage& stage, const Scales& scales, int product) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        decoded_scales_[half] = scales.b[own_.n_subtile][own_.first + 2 * product + half];
      Base::decode(decoder_, own_, stage, product, decoded_scales_, fragments_[product]);
    }

    __device__ __forceinline__ void multiply(const Stage& stage, int product) {
      const int partial = product % kPartials;
      ptx::wgmma_k_block(partials_[partial], fragments_[product], ptx::MatrixDescriptor(stage.a));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        partial_scales_[partial][half] = Decoder::scale(decoded_scales_[half]);
    }

    __device__ __forceinline__ void promote(TransposedAccumulator<kRows>& accumulator,
                                            const Scales& scales, int first_product) {
      const auto* const own =
          reinterpret_cast<const float4*>(scales.a) + ptx::lane() % ptx::kRowLanes;
      float4 next = own[0];
      ptx::wgmma_wait_group();
#pragma unroll
      for (Fragment& partial : partials_) ptx::fence_operand(partial);
#pragma unroll
      for (int first = 0; first < Fragment::kSize; first += 8) {
        const float row_scales[] = {next.x, next.y, next.z, next.w};
        if (first + 8 < Fragment::kSize) next = own[(first / 8 + 1) * ptx::kRowLanes];
#pragma unroll
        for (int partial = 0; partial < kPartials; ++partial) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float factor =
                row_scales[i / 4 * 2 + i % 2] * partial_scales_[partial][i / 2 % 2];
            float& sum = accumulator[first_product + partial].values[first + i];
            sum = fmaf(factor, partials_[partial].values[first + i], sum);
          }
        }
      }
    }

    const Decoder& decoder_;
    const OwnWeights& own_;
    ptx::KBlockFragments fragments_[kProducts] = {};
    KBlockScales<Decoder> decoded_scales_[2] = {};
    Fragment partials_[kPartials] = {};
    float partial_scales_[kPartials][2] = {};
  };
};

}  // namespace ragtile::gpu::sm90
