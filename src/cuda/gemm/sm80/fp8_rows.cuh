// FP8 rows, by weights that are decoded to E4M3. A stage is one k block, whose partial
// product is promoted to FP32 by the product of two scales.
#pragma once

#include "cuda/gemm/decoders/to_e4m3.cuh"
#include "cuda/gemm/sm80/e4m3_mma.cuh"
#include "cuda/gemm/sm80/stage.cuh"

namespace ragtile::gpu::sm80 {

template <class GeometryType, class Rows, class Format>
class Fp8Rows {
  static constexpr int kMmas = kBlockK / ptx::kMmaKBytes;

 public:
  using Geometry = GeometryType;
  using Number = formats::E4M3;
  using Decoder = gpu::Decoder<Rows, Format>;

  static constexpr int kStageK = kBlockK;

  struct Stage {
    SharedMatrix<Geometry::kSubtileColumns, kBlockK / Format::Element::kPerByte> b;
    SharedMatrix<Geometry::kRows, kBlockK> a;
    StagedScales<Decoder, kStageK> b_scales[Geometry::kSubtileColumns];
    float a_scales[Geometry::kRows];
  };

  static __device__ __forceinline__ void load_row_scales(const StageCoordinate& at, Stage& stage) {
    const RowList& rows = at.work.rows;
    if (producer_thread<Geometry>() < rows.count) {
      ptx::cp_async(&stage.a_scales[producer_thread<Geometry>()],
                    at.operands.a_scales.at<float>(0, rows.numbers[producer_thread<Geometry>()],
                                                   at.work.k.first_k_block + at.index));
    }
  }

  template <int kWidth>
  static __device__ __forceinline__ void multiply(const Decoder& decoder,
                                                  Accumulators<Geometry>& accumulators,
                                                  Stage& stage) {
    // Products that run together share their rows, but decoding 4 bits leaves no registers for
    // that.
    constexpr int kTogether = Format::Element::kPerByte == 1 ? kWarpProducts<Geometry> : 1;
#pragma unroll
    for (int first = 0; first < kWarpProducts<Geometry>; first += kTogether)
      add_products<kWidth, kTogether>(decoder, accumulators, stage, first);
  }

 private:
  template <int kWidth, int kProducts>
  static __device__ __forceinline__ void add_products(const Decoder& decoder,
                                                      Accumulators<Geometry>& accumulators,
                                                      Stage& stage, int first) {
    KBlockScales<Decoder> scales[kProducts][2];
    ptx::KBlockFragments codes[kProducts];
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scales[product][half] = stage.b_scales[own_place<Geometry>(2 * (first + product) + half)];
      const auto codes_at = [&](int half, int block, uint32_t byte) {
        return stage.b.template at<char>(own_place<Geometry>(), 0, block,
                                         (2 * (first + product) + half) * 8) +
               byte;
      };
      decoder.decode(matrices_of<Geometry>(stage.b, first + product), codes_at, scales[product],
                     codes[product]);
    }
    ptx::Fragment<kWidth> partials[kProducts] = {};
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      if (kProducts < kWarpProducts<Geometry>)
        __syncwarp();  // keeps later loads from taking the last registers
#pragma unroll
      for (int row = 0; row < kWidth; row += ptx::kMmaN) {
        const uint2 rows =
            ptx::ldmatrix_x2(stage.a.address(ptx::lane() % 8, ptx::lane() / 8 % 2, 2 * i, row));
#pragma unroll
        for (int product = 0; product < kProducts; ++product)
          mma_e4m3(&partials[product].values[row / 2], codes[product][i], rows);
      }
    }
#pragma unroll
    for (int row = 0; row < kWidth; row += ptx::kMmaN) {
      const float2 row_scales =
          reinterpret_cast<const float2*>(&stage.a_scales[row])[ptx::lane() % ptx::kRowLanes];
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float factor =
              (i % 2 == 0 ? row_scales.x : row_scales.y) * Decoder::scale(scales[product][i / 2]);
          float& sum = accumulators[first + product].values[row / 2 + i];
          sum = fmaf(factor, partials[product].values[row / 2 + i] * kProductsShrunkBy, sum);
        }
      }
    }
  }
};

}  // namespace ragtile::gpu::sm80
