// Takes a tile's accumulators to the output. They are transposed: their rows are its columns.
#pragma once

#include <concepts>

#include "cuda/gemm/streaming/chunks.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu::streaming {

template <class Geometry>
using Accumulator = ptx::Fragment<Geometry::kRows>;

template <class Family>
concept OutputScaling = requires(const StreamingGemm& problem, int32_t expert, uint32_t row) {
  // The zero that is added without a bias. Its sign must give the grouped kernel's zeros.
  { Family::kNoBias } -> std::convertible_to<float>;
  // The scale may depend on the weight row only if there is a global scale.
  { Family::kHasGlobalScale } -> std::convertible_to<bool>;
  { Family::output_scale(problem, expert, row) } -> std::same_as<float>;
};

// A consumer thread holds results for two columns of a tile, which are eight apart.
__device__ __forceinline__ uint32_t own_column(int half = 0) {
  return threadIdx.x / kWarpThreads * ptx::kMmaM + ptx::lane() / ptx::kRowLanes + half * 8;
}

// Columns past the last stand for the last, so that they may be read.
__device__ __forceinline__ uint32_t weight_row(const StreamingGemm& problem, uint32_t column) {
  return problem.interleaving.stored_row(min<uint32_t>(column, problem.weights.data.rows - 1));
}

template <class Number>
__device__ __forceinline__ Number rounded(float value) {
  if constexpr (sizeof(Number) == sizeof(float)) {
    return {value};
  } else {
    return {static_cast<uint16_t>(ptx::pack_halves<Number>(value, 0))};
  }
}

// For a consumer warp, and the tiles of one chunk.
template <OutputScaling Family>
class Epilogue {
  using Results = Accumulator<typename Family::Geometry>;
  static constexpr int kOwnRows = Results::kSize / 2;
  static constexpr int32_t kDropped = -1;

 public:
  __device__ Epilogue(const StreamingGemm& problem, const Chunk& chunk)
      : problem_(problem), chunk_(chunk) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = Results::column_in_row(i, ptx::lane());
      out_rows_[i] = row < chunk.rows.count ? chunk.rows.numbers[row] : kDropped;
    }
  }

  // Call it before the main loop, which then hides its loads.
  __device__ __forceinline__ void begin_tile(uint32_t first_column) {
    column_ = first_column + own_column();
    // Registers are scarce, so two lanes that have the same columns hold the scale of one each.
    scale_ = Family::output_scale(problem_, chunk_.matrix,
                                  weight_row(problem_, column_ + ptx::laneid() % 2 * 8));
    if (!problem_.bias.present()) return;
    visit_float(problem_.bias.dtype, [&]<class Number>(Number) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        bias_[i] =
            problem_.bias.at<Number>(0, chunk_.matrix, weight_row(problem_, column_ + i * 8))
                ->value();
      }
    });
  }

  __device__ __forceinline__ void store(Results& results) const {
    scale_and_add_bias(results);
    if (problem_.is_gated) return store_gated(results);
    visit_float(problem_.out.dtype, [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
        for (int j = 0; j < 2; ++j) write(i, column_ + j * 8, rounded<Out>(results.in_row(j, i)));
      }
    });
  }

 private:
  __device__ __forceinline__ void scale_and_add_bias(Results& results) const {
    float scales[] = {scale_, scale_};
    if constexpr (Family::kHasGlobalScale) {
#pragma unroll
      for (int i = 0; i < 2; ++i) scales[i] = __shfl_sync(kAllLanes, scale_, i, 2);
    }
#pragma unroll
    for (int i = 0; i < Results::kSize; ++i)
      results.values[i] = fmaf(results.values[i], scales[i / 2 % 2], bias_[i / 2 % 2]);
  }

  // The output's row stride fits 32 bits, since it is contiguous or nearly so.
  template <class Out>
  __device__ __forceinline__ void write(int own_row, uint32_t column, Out value) const {
    const View& out = problem_.out;
    Out* const target =
        static_cast<Out*>(out.data) + (uint64_t{static_cast<uint32_t>(out_rows_[own_row])} *
                                           static_cast<uint32_t>(out.row_stride) +
                                       column);
    if (out_rows_[own_row] != kDropped && column < out.columns) *target = value;
  }

  // A lane with two gate values trades one for an up value of the lane that has the next column.
  // They are rounded to BF16 first, as they are between the unfused kernels.
  __device__ __forceinline__ void store_gated(const Results& results) const {
    using Half = formats::BFloat16;
    const bool has_gates = column_ % 2 == 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (Results::column_in_row(i, 0) >= chunk_.rows.count) break;
      const float first = rounded<Half>(results.in_row(0, i)).value();
      const float second = rounded<Half>(results.in_row(1, i)).value();
      const float traded = __shfl_xor_sync(kAllLanes, has_gates ? second : first, ptx::kRowLanes);
      const float gated = problem_.gating.apply<ptx::ApproximateMath>(
          has_gates ? GateAndUp{first, traded} : GateAndUp{traded, second});
      write(i, (column_ + (has_gates ? 0 : 8)) / 2, rounded<Half>(gated));
    }
  }

  const StreamingGemm& problem_;
  const Chunk& chunk_;
  int32_t out_rows_[kOwnRows];
  uint32_t column_ = 0;
  float scale_;
  float bias_[2] = {Family::kNoBias, Family::kNoBias};
};

}  // namespace ragtile::gpu::streaming
