// BF16 rows, by weights that are decoded to BF16. The order along K is Hopper's.
#pragma once

#include "cuda/gemm/decoders/to_bf16.cuh"
#include "cuda/gemm/sm80/stage.cuh"

namespace ragtile::gpu::sm80 {

template <class GeometryType, class Format>
class Bf16Rows {
 public:
  using Geometry = GeometryType;
  using Number = formats::BFloat16;
  using Decoder = gpu::Decoder<Number, Format>;

  static constexpr int kStageK = max(formats::elements_in<Format>(Geometry::kWeightRowBytes), 64);

  struct Stage {
    SharedMatrix<Geometry::kSubtileColumns, formats::bytes_of<Format>(kStageK)> b;
    SharedMatrix<Geometry::kRows, kStageK * sizeof(Number)> a;
    StagedScales<Decoder, kStageK> b_scales[Geometry::kSubtileColumns];
  };

  static __device__ void load_row_scales(const StageCoordinate&, Stage&) {}

  template <int kWidth>
  static __device__ __forceinline__ void multiply(const Decoder& decoder,
                                                  Accumulators<Geometry>& accumulators,
                                                  Stage& stage) {
    const auto decode = [&](int product, int mma) {
      const auto codes_at = [&](int half, int piece) {
        return *stage.b.template at<uint4>(own_place<Geometry>(), 0, piece,
                                           (2 * product + half) * 8);
      };
      const auto scales_of = [&](int half) -> auto& {
        return stage.b_scales[own_place<Geometry>(2 * product + half)];
      };
      return decoder.fragment(mma, matrices_of<Geometry>(stage.b, product), codes_at, scales_of);
    };
    // One ldmatrix serves two MMAs. They lie along K, unless registers are too scarce to hold the
    // weights of both.
    constexpr bool kIsTall = Geometry::kRows > 32;
    constexpr int kAlongK = kIsTall ? 1 : 2;
    constexpr int kAlongRows = 2 / kAlongK;
    const uint32_t matrix = ptx::lane() / 8;
#pragma unroll
    for (int mma = 0; mma < kStageK / Decoder::kMmaK; mma += kAlongK) {
      if (kIsTall) __syncwarp();  // keeps later loads from taking the last registers
      uint4 weights[kWarpProducts<Geometry>][kAlongK];
#pragma unroll
      for (int product = 0; product < kWarpProducts<Geometry>; ++product) {
#pragma unroll
        for (int i = 0; i < kAlongK; ++i) weights[product][i] = decode(product, mma + i);
      }
#pragma unroll
      for (int row = 0; row < kWidth; row += kAlongRows * ptx::kMmaN) {
        const uint4 rows = ptx::ldmatrix_x4(stage.a.address(
            ptx::lane() % 8 + matrix / (2 * kAlongK) * 8, matrix % (2 * kAlongK), 2 * mma, row));
#pragma unroll
        for (int product = 0; product < kWarpProducts<Geometry>; ++product) {
          float* const sums = &accumulators[product].values[row / 2];
          ptx::mma_bf16(sums, weights[product][0], {rows.x, rows.y});
          ptx::mma_bf16(sums + 4 * (kAlongRows - 1), weights[product][kAlongK - 1],
                        {rows.z, rows.w});
        }
      }
    }
  }
};

}  // namespace ragtile::gpu::sm80
