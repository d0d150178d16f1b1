// The residual sum and RMSNorm, for a block that holds some rows in its registers. A team of eight
// lanes holds a k block, and sums go by k blocks, so every kernel that uses this gives the same
// bits.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/dense/quotient.cuh"
#include "ops/dense/norm.hpp"

namespace ragtile::gpu {

using RowPiece = Vector<formats::BFloat16, Normalize::kPieceLength>;
constexpr int kPieceTeam = kBlockK / Normalize::kPieceLength;

// Each team holds up to kHeld k blocks. What lies past the rows' end is zero. kWhole is for an
// operation that has whole pieces. It leaves out the code for any other layout, since the time of a
// short kernel is largely that of fetching its code.
template <int kHeld, class Weight = formats::BFloat16, bool kWhole = true>
class Normalizer {
  static constexpr int kLength = Normalize::kPieceLength;

 public:
  // For a block of `threads` threads. It comes before the wait for the previous kernel, and
  // does all that it can there.
  __device__ __forceinline__ Normalizer(const Normalize& op, uint32_t first_token, uint32_t tokens,
                                        uint32_t k_blocks, uint32_t threads)
      : op_(op),
        first_token_(first_token),
        items_(tokens * k_blocks),
        k_blocks_(k_blocks),
        threads_(threads) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t token = small_quotient(item(i), k_blocks);
      const uint32_t column =
          (item(i) - token * k_blocks) * kBlockK + threadIdx.x % kPieceTeam * kLength;
      places_[i] = {0, item(i) < items_ ? first_token + token : kNoRow, column};
      ptx::keep_in_register(places_[i].column);
      aim(values_[i], op.x, places_[i], places_[i].row);
      aim(residuals_[i], op.norm.residual, places_[i], places_[i].row);
      aim(weights_[i], op.norm.weight, places_[i], 0);
      if (token == 0 && weights_[i].source != nullptr) ptx::prefetch_to_l2(weights_[i].source);
    }
  }

  // Does not wait for its loads. The L1 answers in order, so longer ones must come after this.
  __device__ __forceinline__ void start() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      load(values_[i], op_.x, places_[i], places_[i].row);
      load(residuals_[i], op_.norm.residual, places_[i], places_[i].row);
      load(weights_[i], op_.norm.weight, places_[i], 0);
    }
  }

  // `squares` is shared memory, with a float for each k block of each token.
  // Each warp calls `visit(at, piece)` as one, and a piece that no token has is in row kNoRow.
  __device__ __forceinline__ void finish(float* squares, bool writes_sum, auto visit) {
    if (op_.norm.present()) {
      for_each([&](int i) { add_and_square(i, squares, writes_sum); });
      __syncthreads();
    }
    for_each([&](int i) {
      if (op_.norm.present()) normalize(i, squares);
      visit(places_[i], values_[i]);
    });
  }

  // Calls `visit` again with what `finish` gave it.
  __device__ __forceinline__ void revisit(auto visit) const {
    for_each([&](int i) { visit(places_[i], values_[i]); });
  }

  __device__ __forceinline__ void store_plain(Coordinate at, const RowPiece& piece) const {
    if (op_.plain.present()) store(piece, op_.plain, at);
  }

  __device__ __forceinline__ void store_fp8(Coordinate at, const RowPiece& piece) const {
    if (!op_.fp8.data.present()) return;
    const auto [codes, scale] = quantize_in_teams(piece);
    store(codes, op_.fp8.data, at);
    if (at.row != kNoRow && at.column % kBlockK == 0)
      *op_.fp8.scales.at<float>(0, at.row, at.column / kBlockK) = scale;
  }

 private:
  template <class Element>
  struct Input : Vector<Element, kLength> {
    const Element* source = nullptr;  // of a whole piece, if there is one to load
  };

  [[nodiscard]] __device__ uint32_t item(int i) const {
    return (i * threads_ + threadIdx.x) / kPieceTeam;
  }
  static __device__ View rows_of(const View& view) {
    return kWhole ? view.with_dense_rows() : view;
  }

  [[nodiscard]] __device__ bool is_inside(Coordinate at) const {
    return at.row != kNoRow && at.column < op_.x.columns;
  }

  __device__ __forceinline__ void for_each(auto visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * threads_ >= items_ * kPieceTeam) break;
      visit(i);
    }
  }

  template <class Element>
  __device__ __forceinline__ void aim(Input<Element>& piece, const View& view, Coordinate at,
                                      uint32_t row) const {
    if constexpr (kWhole) {
      if (view.present() && is_inside(at))
        piece.source = rows_of(view).template at<Element>(0, row, at.column);
      ptx::keep_in_register(piece.source);
#pragma unroll
      for (uint32_t& word : piece.words) ptx::keep_in_register(word);
    }
  }

  template <class Element>
  __device__ __forceinline__ void load(Input<Element>& piece, const View& view, Coordinate at,
                                       uint32_t row) const {
    if constexpr (!kWhole) piece.load(view, {0, row, at.column});
    if (piece.source == nullptr) return;
    __builtin_assume(__isGlobal(piece.source));
    piece.load_whole(piece.source);
  }

  template <class Element>
  __device__ __forceinline__ void store(const Vector<Element, kLength>& piece, const View& view,
                                        Coordinate at) const {
    if constexpr (kWhole) {
      if (is_inside(at))
        piece.store_whole(rows_of(view).template at<Element>(0, at.row, at.column));
    } else {
      piece.store(view, at);
    }
  }

  __device__ __forceinline__ void add_and_square(int i, float* squares, bool writes_sum) {
    if (op_.norm.residual.present()) {
      constexpr uint32_t kOnes = 0x3F80'3F80;
#pragma unroll
      for (int j = 0; j < RowPiece::kWords; ++j)
        values_[i].words[j] = ptx::fma_bf16x2(values_[i].words[j], kOnes, residuals_[i].words[j]);
      if (writes_sum) store(values_[i], op_.norm.sum, places_[i]);
    }
    float values[kLength];
    values_[i].unpack(values);
    float sums[2] = {};
#pragma unroll
    for (int j = 0; j < kLength; ++j) sums[j % 2] = fmaf(values[j], values[j], sums[j % 2]);
    const float sum = team_sum<kPieceTeam>(sums[0] + sums[1]);
    if (places_[i].row != kNoRow && threadIdx.x % kPieceTeam == 0) squares[item(i)] = sum;
  }

  __device__ __forceinline__ void normalize(int i, const float* squares) {
    const uint32_t first =
        places_[i].row == kNoRow ? 0 : (places_[i].row - first_token_) * k_blocks_;
    float sum = 0;
#pragma unroll 1
    for (uint32_t k_block = threadIdx.x % kPieceTeam; k_block < k_blocks_; k_block += kPieceTeam)
      sum += squares[first + k_block];
    const float inverse_count = __fdividef(1, static_cast<float>(op_.x.columns));
    const float factor = rsqrtf(fmaf(team_sum<kPieceTeam>(sum), inverse_count, op_.norm.eps));
    float values[kLength];
    float weights[kLength];
    values_[i].unpack(values);
    weights_[i].unpack(weights);
#pragma unroll
    for (int j = 0; j < kLength; ++j) values[j] = values[j] * factor * weights[j];
    values_[i].pack(values);
  }

  const Normalize& op_;
  uint32_t first_token_;
  uint32_t items_;
  uint32_t k_blocks_;
  uint32_t threads_;
  Coordinate places_[kHeld];
  Input<formats::BFloat16> values_[kHeld];
  Input<formats::BFloat16> residuals_[kHeld];
  Input<Weight> weights_[kHeld];
};

}  // namespace ragtile::gpu
