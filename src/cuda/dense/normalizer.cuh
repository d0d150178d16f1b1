// The residual sum and RMSNorm, for a block that holds some rows in its registers. A team of eight
// lanes holds a k block, and sums go by k blocks, so every kernel that uses this gives the same
// bits.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "ops/dense/norm.hpp"

namespace ragtile::gpu {

using RowPiece = Vector<formats::BFloat16, 16>;
constexpr int kPieceTeam = kBlockK / 16;

// Each team holds up to kHeld k blocks. What lies past the rows' end is zero.
template <int kHeld>
class Normalizer {
  static constexpr int kLength = kBlockK / kPieceTeam;

 public:
  __device__ Normalizer(const Normalize& op, uint32_t first_token, uint32_t tokens,
                        uint32_t k_blocks)
      : op_(op), first_token_(first_token), items_(tokens * k_blocks), k_blocks_(k_blocks) {}

  // It may come before the wait for the previous kernel.
  __device__ __forceinline__ void prefetch() const {
    const View& weight = op_.norm.weight;
    const uint32_t byte = threadIdx.x * 128;
    if (byte < weight.columns * size_of(weight.dtype) && weight.column_stride == 1)
      ptx::prefetch_to_l2(static_cast<const char*>(weight.data) + byte);
  }

  // Does not wait for its loads.
  __device__ __forceinline__ void start() {
    for_each([&](int i, Coordinate at) {
      values_[i].load(op_.x, at);
      residuals_[i].load(op_.norm.residual, at);
    });
  }

  // For the whole block. `squares` is shared memory, with a float for each k block of each token.
  // Each warp calls `visit(at, piece)` as one, and a piece that no token has is in row kNoRow.
  __device__ __forceinline__ void finish(float* squares, bool writes_sum, auto visit) {
    if (op_.norm.present()) {
      add_residuals(writes_sum);
      const bool is_wide = op_.norm.weight.dtype == RAGTILE_DTYPE_FLOAT32;
      is_wide ? normalize<formats::Float32>(squares) : normalize<formats::BFloat16>(squares);
    }
    for_each([&](int i, Coordinate at) { visit(at, values_[i]); });
  }

  // Writes a piece to the results in global memory.
  __device__ __forceinline__ void store(Coordinate at, const RowPiece& piece) const {
    piece.store(op_.plain, at);
    if (!op_.fp8.data.present()) return;
    const auto [codes, scale] = quantize_in_teams(piece);
    codes.store(op_.fp8.data, at);
    if (at.row != kNoRow && at.column % kBlockK == 0)
      *op_.fp8.scales.at<float>(0, at.row, at.column / kBlockK) = scale;
  }

 private:
  [[nodiscard]] __device__ uint32_t item(int i) const {
    return (i * blockDim.x + threadIdx.x) / kPieceTeam;
  }

  __device__ __forceinline__ void for_each(auto visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (item(i) - ptx::lane() / kPieceTeam >= items_) break;
      // Both numbers are small, so this is their exact quotient.
      const auto token = static_cast<uint32_t>(__fdividef(item(i) + 0.5F, k_blocks_));
      const uint32_t column =
          (item(i) - token * k_blocks_) * kBlockK + threadIdx.x % kPieceTeam * kLength;
      visit(i, Coordinate{0, item(i) < items_ ? first_token_ + token : kNoRow, column});
    }
  }

  __device__ __forceinline__ void add_residuals(bool writes_sum) {
    if (!op_.norm.residual.present()) return;
    for_each([&](int i, Coordinate at) {
      constexpr uint32_t kOnes = 0x3F80'3F80;
#pragma unroll
      for (int j = 0; j < RowPiece::kWords; ++j)
        values_[i].words[j] = ptx::fma_bf16x2(values_[i].words[j], kOnes, residuals_[i].words[j]);
      if (writes_sum) values_[i].store(op_.norm.sum, at);
    });
  }

  // Both kinds of 16-bit weights are loaded as BF16's bits.
  template <class Stored>
  __device__ __forceinline__ void normalize(float* squares) {
    Vector<Stored, kLength> weights[kHeld];
    for_each([&](int i, Coordinate at) { weights[i].load(op_.norm.weight, {0, 0, at.column}); });
    for_each([&](int i, Coordinate at) {
      float values[kLength];
      values_[i].unpack(values);
      float sum = 0;
#pragma unroll
      for (const float value : values) sum = fmaf(value, value, sum);
      sum = team_sum<kPieceTeam>(sum);
      if (at.row != kNoRow && threadIdx.x % kPieceTeam == 0) squares[item(i)] = sum;
    });
    __syncthreads();
    for_each([&](int i, Coordinate at) {
      const float factor = factor_of(squares, at.row);
      float values[kLength];
      float weight[kLength];
      values_[i].unpack(values);
      if (sizeof(Stored) == 2 && op_.norm.weight.dtype == RAGTILE_DTYPE_FLOAT16) {
        reinterpret_cast<const Vector<formats::Float16, kLength>&>(weights[i]).unpack(weight);
      } else {
        weights[i].unpack(weight);
      }
#pragma unroll
      for (int j = 0; j < kLength; ++j) values[j] = values[j] * factor * weight[j];
      values_[i].pack(values);
    });
  }

  [[nodiscard]] __device__ __forceinline__ float factor_of(const float* squares,
                                                           uint32_t row) const {
    const uint32_t first = row == kNoRow ? 0 : (row - first_token_) * k_blocks_;
    float sum = 0;
#pragma unroll 2
    for (uint32_t k_block = threadIdx.x % kPieceTeam; k_block < k_blocks_; k_block += kPieceTeam)
      sum += squares[first + k_block];
    const float inverse_count = __fdividef(1, static_cast<float>(op_.x.columns));
    return rsqrtf(fmaf(team_sum<kPieceTeam>(sum), inverse_count, op_.norm.eps));
  }

  const Normalize& op_;
  uint32_t first_token_;
  uint32_t items_;
  uint32_t k_blocks_;
  RowPiece values_[kHeld];
  RowPiece residuals_[kHeld];
};

}  // namespace ragtile::gpu
