// The weights that the portable kernels multiply by block FP8 rows. Each kind loads its scales, and
// gives a thread the E4M3 fragments of one of its products.
#pragma once

#include "cuda/gemm/folded_decoder.cuh"
#include "cuda/gemm/sm80/microscales.cuh"
#include "cuda/gemm/weight_decoders.cuh"

namespace ragtile::gpu::sm80 {

// Serves both block shapes, and scales for each channel or tensor.
template <class Geometry, class Format>
class Fp8Weights {
 public:
  using Tables = NoTables;

  struct RowScales {
    float scale;
  };

  __device__ Fp8Weights(const Tables&, bool) {}

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    const QuantizedView& weights = at.operands.weights;
    const uint32_t row = weight_row<Geometry>(at.operands, at.column, producer_thread<Geometry>());
    const bool is_square = weights.format == RAGTILE_FORMAT_FP8_128X128;
    scale_ = weights.scales.at<float>(at.work.matrix,
                                      is_square ? row / formats::Fp8_128x128::kBlockRows : row,
                                      at.work.k.first_k_block);
  }

  __device__ __forceinline__ void start_scales(const StageCoordinate& at, RowScales* scales) {
    if (producer_thread<Geometry>() < Geometry::kSubtileColumns)
      ptx::cp_async(&scales[producer_thread<Geometry>()].scale, scale_);
    const View& view = at.operands.weights.scales;
    if (view.columns > 1) scale_ += view.column_stride;
  }

  __device__ void finish_scales(RowScales*) const {}

  __device__ __forceinline__ void load(auto& codes, int product, const RowScales (&)[2],
                                       ptx::KBlockFragments& fragments) const {
    const uint32_t place = threadIdx.x / kWarpThreads * Geometry::kWarpColumns + ptx::lane() % 16;
#pragma unroll
    for (int i = 0; i < kBlockK / ptx::kMmaKBytes; ++i)
      fragments[i] =
          ptx::ldmatrix_x4(codes.address(place, ptx::lane() / 16, 2 * i, product * ptx::kMmaM));
  }

 private:
  const float* scale_ = nullptr;  // of the next stage
};

template <class Geometry>
class Fp8Weights<Geometry, formats::Mxfp4> : FoldedDecoder {
  using Codes = MicroscaleCodes<Geometry, formats::Mxfp4, kBlockK, 2>;

 public:
  using Tables = FoldTables;
  using RowScales = FoldedScales;

  using FoldedDecoder::FoldedDecoder;

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    codes_.begin_subtile(at);
  }

  __device__ __forceinline__ void start_scales(const StageCoordinate& at, RowScales*) {
    codes_.load(at);
  }

  __device__ __forceinline__ void finish_scales(RowScales* scales) const {
    if (Codes::takes_part())
      scales[Codes::place()] =
          FoldedScales::of(ptx::prmt(codes_.piece(0), codes_.piece(1), 0x5410));
  }

  __device__ __forceinline__ void load(auto& codes, int product, const RowScales (&scales)[2],
                                       ptx::KBlockFragments& fragments) const {
    const auto codes_at = [&](int half, int block, uint32_t byte) {
      return codes.template at<char>(own_place<Geometry>(), 0, block, (2 * product + half) * 8) +
             byte;
    };
    decode(codes_at, scales, fragments);
  }

 private:
  Codes codes_;
};

}  // namespace ragtile::gpu::sm80
