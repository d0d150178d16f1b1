// Block FP8 rows, by any of the weights in fp8_weights.cuh. A stage is one k block, whose partial
// product is promoted to FP32 by the product of two scales.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/gemm/sm80/e4m3_mma.cuh"
#include "cuda/gemm/sm80/fp8_weights.cuh"

namespace ragtile::gpu::sm80 {

// A lane's part of one row's k block, which a whole warp quantizes.
struct KBlockPart {
  static constexpr int kLength = kBlockK / kWarpThreads;

  Vector<formats::BFloat16, kLength> input;

  __device__ __forceinline__ void quantize(void* own_codes, float* scale) const {
    float values[kLength];
    input.unpack(values);
    const BlockEncoder encoder(float_of(__reduce_max_sync(kAllLanes, input.amax_bits())));
    encoder.encode(values).store_whole(own_codes);
    if (ptx::lane() == 0) *scale = encoder.scale().value();
  }
};

// With kQuantizesRows, the rows may also be BF16.
template <class GeometryType, class Format, bool kQuantizesRows>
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

  static __device__ bool copies_rows(const Operands& operands) {
    return !kQuantizesRows || operands.a_scales.present();
  }

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    weights_.begin_subtile(at);
  }

  __device__ __forceinline__ void start_loads(const StageCoordinate& at, Stage& stage) {
    weights_.start_scales(at, stage.b_scales);
    const RowList& rows = at.work.rows;
    if (!copies_rows(at.operands)) {
      for_each_own_row(rows, [&](int own, int row) {
        const uint32_t column = at.index * kBlockK + ptx::lane() * KBlockPart::kLength;
        plain_[own] = {};
        plain_[own].input.load(at.operands.a.with_dense_rows(),
                               {0, static_cast<uint32_t>(rows.numbers[row]), column});
      });
    } else if (producer_thread<Geometry>() < rows.count) {
      ptx::cp_async(&stage.a_scales[producer_thread<Geometry>()],
                    at.operands.a_scales.at<float>(0, rows.numbers[producer_thread<Geometry>()],
                                                   at.work.k.first_k_block + at.index));
    }
  }

  __device__ __forceinline__ void finish_loads(const Operands& operands, const Work& work,
                                               Stage& stage) const {
    weights_.finish_scales(stage.b_scales);
    if (copies_rows(operands)) return;
    for_each_own_row(work.rows, [&](int own, int row) {
      plain_[own].quantize(stage.a.template at<uint32_t>(row, ptx::lane() / 4) + ptx::lane() % 4,
                           &stage.a_scales[row]);
    });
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
  static constexpr int kPlainRowsEach = kQuantizesRows ? Geometry::kRows / Geometry::kWarps : 1;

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

  static __device__ __forceinline__ void for_each_own_row(const RowList& rows, auto visit) {
#pragma unroll
    for (int own = 0; own < kPlainRowsEach; ++own) {
      const int row =
          own * Geometry::kWarps + static_cast<int>(producer_thread<Geometry>() / kWarpThreads);
      if (row < rows.count) visit(own, row);
    }
  }

  Weights weights_;
  KBlockPart plain_[kPlainRowsEach];
};

}  // namespace ragtile::gpu::sm80
