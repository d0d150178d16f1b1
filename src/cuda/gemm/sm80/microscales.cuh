// Brings the scales of microscaled weights to a stage. They may have any alignment, so they pass
// through registers, where each is converted once for the four lanes that need it.
#pragma once

#include "cuda/gemm/sm80/stage.cuh"

namespace ragtile::gpu::sm80 {

// A thread loads kPieces pieces of one weight row. Each has the scale codes for 64 elements of K.
template <class Geometry, class Format, int kStageK, int kPieces>
class MicroscaleCodes {
 public:
  static constexpr int kPieceK = 64;
  static constexpr int kPieceCodes = kPieceK / Format::kBlockColumns;
  static constexpr int kRowThreads = kStageK / kPieceK / kPieces;

  static __device__ uint32_t place() { return producer_thread<Geometry>() / kRowThreads; }
  static __device__ uint32_t first_piece() {
    return producer_thread<Geometry>() % kRowThreads * kPieces;
  }
  static __device__ bool takes_part() {
    return kRowThreads * Geometry::kSubtileColumns >= kRoleThreads<Geometry> ||
           place() < Geometry::kSubtileColumns;
  }

  // The loads have only one stage's time to land, so the next subtile's first codes are prefetched.
  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    const QuantizedView& weights = at.operands.weights;
    const auto row_for = [&](uint32_t column) {
      const uint32_t row = weight_row<Geometry>(at.operands, column, place());
      return &weights.scale_at<Format>(at.work.matrix, row, 0)->code;
    };
    row_ = row_for(at.column);
    const bool aligned = step(weights) == 1 && reinterpret_cast<uintptr_t>(row_) % kPieceCodes == 0;
    aligned_blocks_ = aligned ? blocks(weights) : 0;
    const uint32_t next = at.column + Geometry::kSubtileColumns;
    if (next < at.work.end_column) ptx::prefetch_to_l2(row_for(next));
  }

  // Does not wait for whole, aligned pieces. Codes past the end of K are zero, since the padding of
  // swizzled scales may hold anything.
  __device__ __forceinline__ void load(const StageCoordinate& at) {
    if (!takes_part()) return;
    const QuantizedView& weights = at.operands.weights;
    const uint32_t first = (at.index * (kStageK / kPieceK) + first_piece()) * kPieceCodes;
    const auto offset = [&](uint32_t block) {
      return weights.swizzled ? static_cast<uint32_t>(formats::Swizzle::offset(0, block, 0))
                              : block;
    };
    if (first + kPieces * kPieceCodes <= aligned_blocks_) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        ptx::ld_global_l2_128b<kPieceCodes>(row_ + offset(first + i * kPieceCodes), codes_[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      codes_[i][0] = 0;
#pragma unroll
      for (int j = 0; j < kPieceCodes; ++j) {
        const uint32_t block = first + i * kPieceCodes + j;
        if (block < blocks(weights)) codes_[i][0] |= row_[offset(block) * step(weights)] << 8 * j;
      }
    }
  }

  [[nodiscard]] __device__ uint32_t piece(int index) const { return codes_[index][0]; }

 private:
  static __device__ uint32_t blocks(const QuantizedView& weights) {
    return (static_cast<uint32_t>(weights.columns) + Format::kBlockColumns - 1) /
           Format::kBlockColumns;
  }
  static __device__ int64_t step(const QuantizedView& weights) {
    return weights.swizzled ? 1 : weights.scales.column_stride;
  }

  const uint8_t* row_ = nullptr;
  uint32_t aligned_blocks_ = 0;
  uint32_t codes_[kPieces][1] = {};
};

}  // namespace ragtile::gpu::sm80
