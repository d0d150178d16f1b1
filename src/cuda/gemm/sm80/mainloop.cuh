// The main loop of both portable kernels. The weights are the MMA's first operand, so a few rows
// waste little of it, and the results are transposed.
//
//   Warps        Role       Does
//   first half   consumers  decode, mma.sync, and the epilogue
//   second half  producers  cp.async for the weights and the rows, and load and convert the scales
//
// All meet at one barrier for each stage. It says that this stage is full, and that the last is
// free. One more must come between two pieces of work, which start at the same stage.
#pragma once

#include "cuda/gemm/sm80/bf16_rows.cuh"
#include "cuda/gemm/sm80/fp8_rows.cuh"
#include "cuda/gemm/sm80/scale_loaders.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu::sm80 {

// What a kind of rows must say. The consumers call `multiply`, and the producers `load_row_scales`.
template <class Type>
concept Family =
    requires(const typename Type::Decoder& decoder, typename Type::Stage& stage,
             Accumulators<typename Type::Geometry>& accumulators, const StageCoordinate& at) {
      requires WeightDecoder<typename Type::Decoder>;
      typename Type::Number;  // an element of `stage.a`
      { Type::kStageK } -> std::convertible_to<int>;
      stage.b_scales;  // StagedScales for each weight row
      Type::load_row_scales(at, stage);
      Type::template multiply<ptx::kMmaN>(decoder, accumulators, stage);
    };

template <class Geometry, class Rows, class Format>
using FamilyFor = std::conditional_t<std::same_as<Rows, formats::BFloat16>,
                                     Bf16Rows<Geometry, Format>, Fp8Rows<Geometry, Rows, Format>>;

template <Family Pair>
struct Pipeline {
  // With only two, a stage would be read before its scales were staged.
  static constexpr int kStages =
      max<int>(Pair::Geometry::kPipelineBytes / sizeof(typename Pair::Stage), 3);

  static __device__ int after(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }

  typename Pair::Stage stages[kStages];
  typename Pair::Decoder::Tables tables;
};

template <Family Pair>
__device__ __forceinline__ int stages_along_k(const Work& work) {
  return static_cast<int>(ceil_div(static_cast<uint32_t>(work.k.columns), Pair::kStageK));
}

template <Family Pair>
class Producer {
  using Geometry = typename Pair::Geometry;
  using Stage = typename Pair::Stage;
  using Number = typename Pair::Number;
  using Format = typename Pair::Decoder::Format;
  using WeightCopy = typename decltype(Stage::b)::template Copy<Geometry>;
  using RowCopy = typename decltype(Stage::a)::template Copy<Geometry>;

  static constexpr int kStages = Pipeline<Pair>::kStages;

 public:
  __device__ Producer(const Operands& operands, const Work& work, Pipeline<Pair>& pipeline)
      : operands_(operands),
        work_(work),
        stages_(pipeline.stages),
        depth_(stages_along_k<Pair>(work)),
        column_(depth_ > 0 ? work.first_column : work.end_column) {}

  __device__ __forceinline__ void run() {
    const int stages =
        static_cast<int>((work_.end_column - work_.first_column) / Geometry::kSubtileColumns) *
        depth_;
#pragma unroll 1
    for (int consumed = 1 - kStages; consumed < stages; ++consumed) {
      if (consumed >= 0) {
        ptx::cp_async_wait_group<kStages - 2>();
        synchronize_roles<Geometry>();
      }
      fill_stage();
    }
  }

 private:
  __device__ __forceinline__ void fill_stage() {
    weight_scales_.finish(operands_, work_,
                          stages_[filled_next_ == 0 ? kStages - 1 : filled_next_ - 1].b_scales);
    if (column_ < work_.end_column) {
      Stage& stage = stages_[filled_next_];
      const StageCoordinate at{operands_, work_, column_, index_};
      if (index_ == 0) begin_subtile(at);
      weight_scales_.start(at, stage.b_scales);
      Pair::load_row_scales(at, stage);
      const int32_t k_left = work_.k.columns - index_ * Pair::kStageK;
      k_left >= Pair::kStageK ? copy<true>(stage, k_left) : copy<false>(stage, k_left);
      if (++index_ == depth_) {
        index_ = 0;
        column_ += Geometry::kSubtileColumns;
      }
    }
    ptx::cp_async_commit_group();
    filled_next_ = Pipeline<Pair>::after(filled_next_);
  }

  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    const View weights = operands_.weights.data.with_dense_rows();
    const uint32_t column = column_ + column_at<Geometry>(WeightCopy::first_row());
    weights_ = weights.at<char>(work_.matrix, operands_.interleaving.stored_row(column),
                                work_.k.first_column + WeightCopy::piece() * kPieceBytes);
    columns_left_ = weights.rows - static_cast<int32_t>(column);
    rows_ = operands_.a.with_dense_rows().template at<Number>(
        0, 0, work_.k.first_column + RowCopy::piece() * (kPieceBytes / sizeof(Number)));
    weight_scales_.begin_subtile(at);
  }

  template <bool kWhole>
  __device__ __forceinline__ void copy(Stage& stage, int32_t k_left) {
    // A thread's columns are all even or all odd, so they are evenly spaced however they are
    // stored.
    const int64_t pair_stride =
        operands_.interleaving.stored_row(2) * operands_.weights.data.row_stride;
    WeightCopy::template start<kWhole>(
        stage.b, formats::bytes_of<Format>(k_left),
        [&](int down) { return static_cast<int32_t>(column_at<Geometry>(down)) < columns_left_; },
        [&](int down) { return weights_ + column_at<Geometry>(down) / 2 * pair_stride; });
    weights_ += formats::bytes_of<Format>(Pair::kStageK);

    const int32_t rows_left = work_.rows.count - static_cast<int32_t>(RowCopy::first_row());
    uint32_t numbers[RowCopy::kCount];  // read together, so that their latencies overlap
#pragma unroll
    for (int i = 0; i < RowCopy::kCount; ++i)
      numbers[i] = work_.rows.numbers[RowCopy::first_row() % Geometry::kRows + i * RowCopy::kStep];
    RowCopy::template start<kWhole>(
        stage.a, k_left * int{sizeof(Number)}, [&](int down) { return down < rows_left; },
        [&](int down) { return rows_ + numbers[down / RowCopy::kStep] * operands_.a.row_stride; });
    rows_ += Pair::kStageK;
  }

  const Operands& operands_;
  const Work& work_;
  Stage* stages_;
  WeightScaleLoader<Geometry, typename Pair::Decoder, Pair::kStageK> weight_scales_;
  int32_t depth_;  // in stages

  // The next stage to be filled, and where it comes from.
  int filled_next_ = 0;
  uint32_t column_;
  int32_t index_ = 0;
  const char* weights_ = nullptr;
  const Number* rows_ = nullptr;  // in row 0
  int32_t columns_left_ = 0;
};

// Uses the narrowest MMAs that cover the rows.
template <Family Pair, int kWidth = Pair::Geometry::kRows>
__device__ __forceinline__ void multiply(const typename Pair::Decoder& decoder, int rows,
                                         Accumulators<typename Pair::Geometry>& accumulators,
                                         typename Pair::Stage& stage) {
  constexpr int kNarrower = kWidth - max(Pair::Geometry::kRows / 4, ptx::kMmaN);
  if constexpr (kNarrower > 0) {
    if (rows <= kNarrower) return multiply<Pair, kNarrower>(decoder, rows, accumulators, stage);
  }
  Pair::template multiply<kWidth>(decoder, accumulators, stage);
}

// Calls `begin(column)` before each n subtile, and `store(column, accumulators)` after it.
template <Family Pair>
__device__ __forceinline__ void consume(const Operands& operands, const Work& work,
                                        Pipeline<Pair>& pipeline, auto begin, auto store) {
  using Geometry = typename Pair::Geometry;
  const typename Pair::Decoder decoder(pipeline.tables, operands.weights.high_first);
  int stage = 0;
#pragma unroll 1
  for (uint32_t column = work.first_column; column < work.end_column;
       column += Geometry::kSubtileColumns) {
    begin(column);
    Accumulators<Geometry> accumulators = {};
#pragma unroll 1
    for (int left = stages_along_k<Pair>(work); left > 0; --left) {
      synchronize_roles<Geometry>();
      multiply<Pair>(decoder, work.rows.count, accumulators, pipeline.stages[stage]);
      stage = Pipeline<Pair>::after(stage);
    }
    store(column, accumulators);
  }
}

// The blocks that can run at once. Nothing keeps two on one SM, so a caller's limit on SMs is a
// limit on blocks.
template <class Geometry, class Parameters>
int resident_blocks(const DeviceScope& scope, void (*kernel)(Parameters), int shared_bytes, int sms,
                    int max_sms) {
  if (max_sms > 0) return sms;
  const int fitting = blocks_per_sm(scope, reinterpret_cast<const void*>(kernel),
                                    kBlockThreads<Geometry>, shared_bytes);
  return sms * min(fitting, Geometry::kBlocksPerSm);
}

}  // namespace ragtile::gpu::sm80
