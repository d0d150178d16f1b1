// FP8 rows that have one scale each, by 4-bit weights. Nothing is promoted, so one product's
// weights are decoded while the other is multiplied.
#pragma once

#include "cuda/gemm/sm90/mixed_input/fp8_rows.cuh"
#include "cuda/gemm/sm90/running_scales.cuh"

namespace ragtile::gpu::sm90 {

// The rows' scales come with a tile's last k block.
template <class Format>
struct TokenRowOperands : E4M3Operands<formats::Fp8PerToken, Format> {
  using Base = E4M3Operands<formats::Fp8PerToken, Format>;
  using typename Base::Decoder;
  using typename Base::OwnWeights;
  using typename Base::Scales;
  using typename Base::Stage;

  template <int kRows>
  class KBlock {
   public:
    __device__ KBlock(const Decoder& decoder, const OwnWeights& own)
        : decoder_(decoder), own_(own) {}

    __device__ __forceinline__ void begin(const Stage& stage, const Scales& scales) {
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) scales_[i] = scales.b[own_.n_subtile][own_.first + i];
      Base::decode(decoder_, own_, stage, 0, scales_, first_);
    }

    __device__ __forceinline__ void issue(TransposedAccumulator<kRows>& accumulator,
                                          const Stage& stage, const Scales&) {
      running_.follow(scales_, accumulator);
      ptx::wgmma_k_block(accumulator[0], first_, ptx::MatrixDescriptor(stage.a), true);
      ptx::KBlockFragments second;
      Base::decode(decoder_, own_, stage, 1, scales_ + 2, second);
      ptx::wgmma_k_block(accumulator[1], second, ptx::MatrixDescriptor(stage.a), true);
      ptx::wgmma_wait_group<1>();
    }

    __device__ __forceinline__ void finish(TransposedAccumulator<kRows>& accumulator,
                                           const Scales& scales, bool is_last) const {
      ptx::wgmma_wait_group();
      if (!is_last) return;
      const auto* const own =
          reinterpret_cast<const float4*>(scales.a) + ptx::laneid() % ptx::kRowLanes;
      float4 four = {};
      running_.apply(accumulator, [&](int index) {
        if (index % 4 == 0) four = own[index / 4 * ptx::kRowLanes];
        return (&four.x)[index % 4];
      });
    }

   private:
    const Decoder& decoder_;
    const OwnWeights& own_;
    KBlockScales<Decoder> scales_[kColumnsEach] = {};
    ptx::KBlockFragments first_ = {};
    RunningScales<Decoder, kProducts> running_;
  };
};

}  // namespace ragtile::gpu::sm90
