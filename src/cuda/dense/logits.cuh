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
constexpr int kLineK = 2 * kStepK;  // a cache line

RAGTILE_HOST_DEVICE int32_t segment_length(int32_t k) {
  return ceil_div(k, kSegments * kLineK) * kLineK;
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
#pragma unroll 1
    for (int k = begin + ptx::lane() % ptx::kRowLanes * kLineK; k < end;
         k += ptx::kRowLanes * kLineK) {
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

  // Where in the tile a lane's sum number `index` is.
  static __device__ int token_of(int index) {
    return index / (kExperts / 2) * ptx::kMmaM + index % 4 / 2 * 8 + ptx::lane() / ptx::kRowLanes;
  }
  static __device__ int expert_of(int index) {
    return index % (kExperts / 2) / 4 * 8 + ptx::lane() % ptx::kRowLanes * 2 + index % 2;
  }

  // For a tile that starts at `token` and `expert`.
  static __device__ __forceinline__ void store(const View& logits, uint32_t token, uint32_t expert,
                                               int index, float sum) {
    token += token_of(index);
    expert += expert_of(index);
    if (token_of(index) < kTokens && token < logits.rows && expert < logits.columns)
      *logits.with_dense_rows().at<float>(0, token, expert) = sum;
  }
};

constexpr int kLogitThreads = kSegments * kWarpThreads;

// A block's tile, whose segments are one for each warp.
template <class Tile>
class SplitTile {
 public:
  using Partials = float[kSegments][Tile::kSums][kWarpThreads];

  // It may come before the wait for the previous kernel.
  __device__ __forceinline__ SplitTile(const View& weight, uint32_t first_token,
                                       uint32_t first_expert)
      : weights_(weight, first_expert),
        first_token_(first_token),
        begin_(ptx::warp() * segment_length(weight.columns)),
        end_(min(begin_ + segment_length(weight.columns), weight.columns)) {
    if (first_token == 0) weights_.prefetch(begin_, end_);
  }

  __device__ __forceinline__ void start() { weights_.load(begin_, end_); }

  // Calls `take(index, logit)` for each of the tile's sums, in one of the warps.
  __device__ __forceinline__ void finish(const View& all_rows, Partials& partials, auto take) {
    typename Tile::Rows rows(all_rows, first_token_);
    typename Tile::Sums sums = {};
    Tile::add_segment(sums, rows, weights_, begin_, end_);
#pragma unroll
    for (int i = 0; i < Tile::kSums; ++i) partials[ptx::warp()][i][ptx::lane()] = sums[i];
    __syncthreads();
    for (int i = ptx::warp(); i < Tile::kSums; i += kSegments) {
      float total = 0;
#pragma unroll
      for (const auto& segment : partials) total += segment[i][ptx::lane()];
      take(i, total);
    }
  }

 private:
  typename Tile::Weights weights_;
  uint32_t first_token_;
  int32_t begin_;
  int32_t end_;
};

}  // namespace ragtile::gpu
