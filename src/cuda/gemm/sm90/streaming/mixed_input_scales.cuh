// The scales of microscaled weights, for the streaming kernel. A producer converts each scale once,
// where four consumer lanes would each do so.
#pragma once

#include "cuda/gemm/sm90/streaming/operands.cuh"
#include "cuda/gemm/weight_decoders.cuh"

namespace ragtile::gpu::sm90::streaming {

// The host makes it, and a whole warp uses it. A stage has kPairs pairs of scales in each row.
template <class Format, int kPairs>
class MicroscaleCodeLoader {
 protected:
  // A few lanes share a row's scales, so that one load touches few cache lines.
  static constexpr int kPairsEach = 32 / Format::kBlockColumns;
  static constexpr int kRowLanes = kPairs / kPairsEach;
  static constexpr int kPieceBytes = 2 * kPairsEach;
  static constexpr int kRowsAtOnce = kWarpThreads / kRowLanes;
  static constexpr int kLoads = kTileColumns / kRowsAtOnce;
  static constexpr int kRunRows = 32;  // evenly spaced even in the swizzled layout
  static constexpr int kRunLoads = kRunRows / kRowsAtOnce;

 public:
  struct Pending {
    uint32_t codes[kLoads][1];
  };

  explicit MicroscaleCodeLoader(const StreamingGemm& problem) {
    const QuantizedView& weights = problem.weights;
    const View& view = weights.scales;
    const auto edges = reinterpret_cast<uintptr_t>(view.data) | view.matrix_stride |
                       view.row_stride | ceil_div(weights.columns, Format::kBlockColumns);
    const bool even = weights.swizzled ? problem.interleaving.first_up_row % kRunRows == 0
                                       : view.row_stride < INT32_MAX / kTileColumns;
    has_even_pieces_ = even && view.column_stride == 1 && edges % kPieceBytes == 0;
    const auto step = [&](int row) {
      return static_cast<int32_t>(code_at(problem, 0, row, 0) - code_at(problem, 0, 0, 0));
    };
    load_step_ = step(kRowsAtOnce);
    run_step_ = step(kRunRows);
  }

  // Scales past the end of K are zero, since the padding of swizzled scales may hold anything.
  __device__ __forceinline__ Pending start(const StreamingGemm& problem, const StageCoordinate& at,
                                           auto&) const {
    const uint32_t block = (at.index * kPairs + own_pair()) * 2;
    const auto has_block = [&](int i) {
      return (block + i) * Format::kBlockColumns < problem.weights.columns;
    };
    Pending pending = {};
    if (!has_block(0)) return pending;
    if (has_even_pieces_ && at.column + kTileColumns <= problem.weights.data.rows) {
      const uint8_t* const first = code_at(problem, at.chunk.expert, at.column + own_row(), block);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        ptx::ld_global_l2_128b<kPieceBytes>(
            first + (i / kRunLoads * run_step_ + i % kRunLoads * load_step_), pending.codes[i]);
      }
      return pending;
    }
    const int64_t block_step = code_at(problem, 0, 0, 1) - code_at(problem, 0, 0, 0);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t row =
          min<uint32_t>(at.column + i * kRowsAtOnce + own_row(), problem.weights.data.rows - 1);
      const uint8_t* const first = code_at(problem, at.chunk.expert, row, block);
#pragma unroll
      for (int j = 0; j < kPieceBytes; ++j) {
        if (has_block(j)) pending.codes[i][0] |= first[j * block_step] << 8 * j;
      }
    }
    return pending;
  }

 protected:
  static __device__ uint32_t own_row() { return ptx::lane() / kRowLanes; }
  static __device__ uint32_t own_pair() { return ptx::lane() % kRowLanes * kPairsEach; }

 private:
  static RAGTILE_HOST_DEVICE const uint8_t* code_at(const StreamingGemm& problem, int32_t expert,
                                                    uint32_t row, uint32_t block) {
    return &problem.weights.scale_at<Format>(expert, problem.interleaving.stored_row(row), block)
                ->code;
  }

  bool has_even_pieces_;  // each lane's scales in a row are one aligned piece, a step from the next
  int32_t load_step_;
  int32_t run_step_;
};

// Converts the scales to BF16.
template <class Format, int kPairs>
class MicroscaleLoader : public MicroscaleCodeLoader<Format, kPairs> {
  using Base = MicroscaleCodeLoader<Format, kPairs>;

 public:
  struct alignas(min<size_t>(kPairs * sizeof(uint32_t), sizeof(uint4))) Row {
    uint32_t pairs[kPairs];
  };
  using Scales = Row[kTileColumns];

  using Base::Base;

  static __device__ __forceinline__ void finish(const typename Base::Pending& pending,
                                                Scales& scales) {
#pragma unroll
    for (int i = 0; i < Base::kLoads; ++i) {
#pragma unroll
      for (int pair = 0; pair < Base::kPairsEach; ++pair) {
        scales[i * Base::kRowsAtOnce + Base::own_row()].pairs[Base::own_pair() + pair] =
            decode_pair(typename Format::Scale{}, pending.codes[i][0], pair);
      }
    }
  }
};

}  // namespace ragtile::gpu::sm90::streaming
