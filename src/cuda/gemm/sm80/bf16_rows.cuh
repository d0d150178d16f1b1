// BF16 rows by microscaled weights. The decoder and the order along K are Hopper's.
#pragma once

#include "cuda/gemm/sm80/microscales.cuh"
#include "cuda/gemm/weight_decoders.cuh"

namespace ragtile::gpu::sm80 {

template <class GeometryType, class Format>
class Bf16Rows {
  using Decoder = gpu::Decoder<typename Format::Element>;

 public:
  using Geometry = GeometryType;
  using WeightFormat = Format;
  using Number = formats::BFloat16;
  using Tables = NoTables;

  static constexpr int kStageK = max(Geometry::kWeightRowBytes * Format::Element::kPerByte, 64);
  static constexpr float kShrunkBy = Decoder::kShrunkBy;

 private:
  static constexpr int kMmaK = ptx::kMmaKBytes / sizeof(Number);
  static constexpr int kPairs = kStageK / Format::kBlockColumns / 2;
  static constexpr int kPiecesEach =
      kStageK / 64 * Geometry::kSubtileColumns / kRoleThreads<Geometry>;

  using Codes = MicroscaleCodes<Geometry, Format, kStageK, kPiecesEach>;

  struct alignas(min<size_t>(kPairs * sizeof(uint32_t), sizeof(uint4))) RowScales {
    uint32_t pairs[kPairs];  // of BF16
  };

 public:
  struct Stage {
    SharedMatrix<Geometry::kSubtileColumns, kStageK / Format::Element::kPerByte> b;
    SharedMatrix<Geometry::kRows, kStageK * sizeof(Number)> a;
    RowScales b_scales[Geometry::kSubtileColumns];
  };

  __device__ Bf16Rows(const Operands& operands, const Tables&)
      : decoder_(operands.weights.high_first) {}

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    codes_.begin_subtile(at);
  }

  __device__ __forceinline__ void start_loads(const StageCoordinate& at, Stage&) {
    codes_.load(at);
  }

  __device__ __forceinline__ void finish_loads(Stage& stage) const {
    constexpr int kPiecePairs = Codes::kPieceCodes / 2;
    uint32_t* const own = &stage.b_scales[Codes::place()].pairs[Codes::first_piece() * kPiecePairs];
#pragma unroll
    for (int i = 0; i < kPiecesEach * kPiecePairs; ++i)
      own[i] =
          decode_pair(typename Format::Scale{}, codes_.piece(i / kPiecePairs), i % kPiecePairs);
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(Accumulators<Geometry>& accumulators,
                                           Stage& stage) const {
    // One ldmatrix serves two MMAs. They lie along K, unless registers are too scarce to hold the
    // weights of both.
    constexpr bool kIsTall = Geometry::kRows > 32;
    constexpr int kAlongK = kIsTall ? 1 : 2;
    constexpr int kAlongRows = 2 / kAlongK;
    const uint32_t matrix = ptx::lane() / 8;
#pragma unroll
    for (int mma = 0; mma < kStageK / kMmaK; mma += kAlongK) {
      if (kIsTall) __syncwarp();  // keeps later loads from taking the last registers
      uint4 weights[kWarpProducts<Geometry>][kAlongK];
#pragma unroll
      for (int product = 0; product < kWarpProducts<Geometry>; ++product) {
#pragma unroll
        for (int i = 0; i < kAlongK; ++i) {
          const uint2 upper = decode(stage, 2 * product, mma + i);
          const uint2 lower = decode(stage, 2 * product + 1, mma + i);
          weights[product][i] = {upper.x, lower.x, upper.y, lower.y};
        }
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

 private:
  [[nodiscard]] __device__ __forceinline__ uint2 decode(Stage& stage, int own, int mma) const {
    const RowScales& scales = stage.b_scales[own_place<Geometry>(own)];
    const int block = mma * kMmaK / Format::kBlockColumns;
    return decoder_.decode(
        *stage.b.template at<uint4>(own_place<Geometry>(), 0, mma / Decoder::kMmas, own * 8),
        mma % Decoder::kMmas, ptx::repeat_half(scales.pairs[block / 2], block % 2));
  }

  Decoder decoder_;
  Codes codes_;
};

}  // namespace ragtile::gpu::sm80
