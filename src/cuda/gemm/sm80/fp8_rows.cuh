// Block FP8 rows, by any of the weights in fp8_weights.cuh. A stage is one k block, whose partial
// product is promoted to FP32 by the product of two scales.
#pragma once

#include "cuda/gemm/sm80/e4m3_mma.cuh"
#include "cuda/gemm/sm80/fp8_weights.cuh"

namespace ragtile::gpu::sm80 {

template <class GeometryType, class Format>
class Fp8Rows {
  using Weights = Fp8Weights<GeometryType, Format>;
  static constexpr int kMmas = kBlockK / ptx::kMmaKBytes;

 public:
  using Geometry = GeometryType;
  using WeightFormat = Format;
  using Number = formats::E4M3;
  using Tables = typename Weights::Tables;

  static constexpr int kStageK = kBlockK;
  static constexpr float kShrunkBy = 1;

  struct Stage {
    SharedMatrix<Geometry::kSubtileColumns, kBlockK / Format::Element::kPerByte> b;
    SharedMatrix<Geometry::kRows, kBlockK> a;
    typename Weights::RowScales b_scales[Geometry::kSubtileColumns];
    float a_scales[Geometry::kRows];
  };

  __device__ Fp8Rows(const Operands& operands, const Tables& tables)
      : weights_(tables, operands.weights.high_first) {}

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    weights_.begin_subtile(at);
  }

  __device__ __forceinline__ void start_loads(const StageCoordinate& at, Stage& stage) {
    weights_.start_scales(at, stage.b_scales);
    const RowList& rows = at.work.rows;
    if (producer_thread<Geometry>() < rows.count) {
      ptx::cp_async(&stage.a_scales[producer_thread<Geometry>()],
                    at.operands.a_scales.at<float>(0, rows.numbers[producer_thread<Geometry>()],
                                                   at.work.k.first_k_block + at.index));
    }
  }

  __device__ __forceinline__ void finish_loads(Stage& stage) const {
    weights_.finish_scales(stage.b_scales);
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(Accumulators<Geometry>& accumulators,
                                           Stage& stage) const {
    // Products that run together share their rows, but decoding MXFP4 leaves no registers for that.
    constexpr int kTogether = Format::Element::kPerByte == 1 ? kWarpProducts<Geometry> : 1;
#pragma unroll
    for (int first = 0; first < kWarpProducts<Geometry>; first += kTogether)
      add_products<kWidth, kTogether>(accumulators, stage, first);
  }

 private:
  template <int kWidth, int kProducts>
  __device__ __forceinline__ void add_products(Accumulators<Geometry>& accumulators, Stage& stage,
                                               int first) const {
    typename Weights::RowScales scales[kProducts][2];
    ptx::KBlockFragments codes[kProducts];
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scales[product][half] = stage.b_scales[own_place<Geometry>(2 * (first + product) + half)];
      weights_.load(stage.b, first + product, scales[product], codes[product]);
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
              (i % 2 == 0 ? row_scales.x : row_scales.y) * scales[product][i / 2].scale;
          float& sum = accumulators[first + product].values[row / 2 + i];
          sum = fmaf(factor, partials[product].values[row / 2 + i] * kProductsShrunkBy, sum);
        }
      }
    }
  }

  Weights weights_;
};

}  // namespace ragtile::gpu::sm80
