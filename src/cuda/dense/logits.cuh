// A router's logits, by mma.sync on operands that go straight to registers. K is cut into eight
// segments, whose sums are added in order. One warp may take them in turn, or each of eight warps
// takes one, and the bits are the same.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/threads.cuh"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {

constexpr int kSegments = 8;
// In a step, four lanes each load 16 bytes of a row. Both operands are permuted alike along K.
constexpr int kLaneK = sizeof(uint4) / sizeof(formats::BFloat16);
constexpr int kStepK = ptx::kRowLanes * kLaneK;

RAGTILE_HOST_DEVICE int32_t segment_length(int32_t k) {
  return ceil_div(k, kSegments * kStepK) * kStepK;
}

// A lane's part of kCount rows that are eight apart, for kSteps steps.
template <int kCount, int kSteps>
class Fragments {
 public:
  // Rows past the last stand for the last.
  __device__ __forceinline__ Fragments(const View& matrix, uint32_t first_row) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t row =
          ::min(first_row + i * 8 + ptx::lane() / ptx::kRowLanes, matrix.rows - 1U);
      rows_[i] = matrix.with_dense_rows().at<formats::BFloat16>(0, row, own_column());
    }
  }

  __device__ __forceinline__ void prefetch(int32_t begin, int32_t end) const {
    constexpr int kLine = 128 / sizeof(formats::BFloat16);
#pragma unroll 1
    for (int k = begin + ptx::lane() % ptx::kRowLanes * kLine; k < end;
         k += ptx::kRowLanes * kLine) {
#pragma unroll
      for (const auto* row : rows_) ptx::prefetch_to_l2(row + (k - own_column()));
    }
  }

  // What lies from `end` on is zero.
  __device__ __forceinline__ void load(int32_t k, int32_t end) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        words[step][i] = {};
        if (k + step * kStepK + own_column() < end)
          words[step][i] = *reinterpret_cast<const uint4*>(rows_[i] + k + step * kStepK);
      }
    }
  }

  uint4 words[kSteps][kCount];

 private:
  static __device__ int own_column() { return ptx::lane() % ptx::kRowLanes * kLaneK; }

  const formats::BFloat16* rows_[kCount];
};

// A warp's tile is kTokens by kExperts, and it has the loads of kSteps steps in flight.
template <int kTokenCount, int kExpertCount, int kSteps>
struct WarpLogits {
  static constexpr int kTokens = kTokenCount;
  static constexpr int kExperts = kExpertCount;
  static constexpr int kDown = ceil_div(kTokens, ptx::kMmaM);
  static constexpr int kBatchK = kSteps * kStepK;

  using Rows = Fragments<kTokens / 8, kSteps>;
  using Weights = Fragments<kExperts / 8, kSteps>;
  static constexpr int kSums = kDown * kExperts / 2;
  using Sums = float[kSums];

  static __device__ __forceinline__ void add_step(Sums& sums, const uint4 (&rows)[kTokens / 8],
                                                  const uint4 (&weights)[kExperts / 8]) {
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const int down = i / (kExperts / 8);
      const uint4 upper = rows[2 * down];
      const uint4 lower = rows[min(2 * down + 1, kTokens / 8 - 1)];
      const uint4 weight = weights[i % (kExperts / 8)];
      ptx::mma_bf16(&sums[4 * i], {upper.x, lower.x, upper.y, lower.y}, {weight.x, weight.y});
      ptx::mma_bf16(&sums[4 * i], {upper.z, lower.z, upper.w, lower.w}, {weight.z, weight.w});
    }
  }

  // `weights` holds the segment's first batch already.
  static __device__ __forceinline__ void add_segment(Sums& sums, Rows& rows, Weights& weights,
                                                     int32_t begin, int32_t end) {
#pragma unroll 1
    for (int32_t k = begin; k < end; k += kBatchK) {
      if (k > begin) weights.load(k, end);
      rows.load(k, end);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step > 0 && k + step * kStepK >= end) break;
        add_step(sums, rows.words[step], weights.words[step]);
      }
    }
  }

  // Stores a lane's sum number `index`, for a tile that starts at `token` and `expert`.
  static __device__ __forceinline__ void store(const View& logits, uint32_t token, uint32_t expert,
                                               int lane, int index, float sum) {
    const int row = index / (kExperts / 2) * ptx::kMmaM + index % 4 / 2 * 8 + lane / ptx::kRowLanes;
    expert += index % (kExperts / 2) / 4 * 8 + lane % ptx::kRowLanes * 2 + index % 2;
    if (row < kTokens && token + row < logits.rows && expert < logits.columns)
      *logits.with_dense_rows().at<float>(0, token + row, expert) = sum;
  }
};

}  // namespace ragtile::gpu
