// The router for more than a few tokens: one kernel makes the logits, and another the choice.
#include "cuda/dense/choice.cuh"
#include "cuda/dense/logits.cuh"
#include "cuda/dense/route.hpp"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {
namespace {

using Small = WarpLogits<16, 16, 8>;
using Large = WarpLogits<32, 32, 4>;

template <class Tile>
__global__ void __launch_bounds__(kLogitThreads, 1)
    split_logits_kernel(const __grid_constant__ Router router) {
  __shared__ typename SplitTile<Tile>::Partials partials;
  const uint32_t token = blockIdx.x * Tile::kTokens;
  const uint32_t expert = blockIdx.y * Tile::kExperts;
  SplitTile<Tile> tile(router.weight, token, expert);
  ptx::griddepcontrol_wait();
  tile.start();
  tile.finish(router.rows, partials, [&](int index, float logit) {
    Tile::store(router.choice.logits, token, expert, index, logit);
  });
}

// With many tokens, a block's warps take different tiles, and share their operands through shared
// memory. A stage holds a cache line of each of the block's tokens, and then of its experts.
class StagedOperands {
 public:
  static constexpr int kWarpsAcross = 4;
  static constexpr int kTokens = kSegments / kWarpsAcross * Large::kTokens;
  static constexpr int kExperts = kWarpsAcross * Large::kExperts;
  static constexpr int kStages = 4;

  // The extra row puts the two steps of a line in different banks.
  using Stage = uint4[kLineK / kStepK][kTokens + kExperts + 1][ptx::kRowLanes];

  __device__ __forceinline__ StagedOperands(const Router& router, Stage* stages)
      : stages_(stages), length_(router.weight.columns) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const bool is_token = i * kRowsAtOnce < kTokens;
      const View& matrix = is_token ? router.rows : router.weight;
      const uint32_t row =
          (is_token ? blockIdx.x * kTokens : blockIdx.y * kExperts - kTokens) + own_row(i);
      sources_[i] =
          matrix.with_dense_rows().at<formats::BFloat16>(0, ::min(row, matrix.rows - 1U), own_k());
    }
  }

  [[nodiscard]] __device__ Stage& stage_of(int32_t k) const {
    return stages_[k / kLineK % kStages];
  }

  __device__ __forceinline__ void copy(int32_t k) const {
    auto& step = stage_of(k)[own_k() / kStepK];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      ptx::cp_async_if(k < length_,
                       ptx::shared_address(&step[own_row(i)][threadIdx.x % ptx::kRowLanes]),
                       sources_[i] + k, k + own_k() >= length_);
    }
    ptx::cp_async_commit_group();
  }

 private:
  static constexpr int kRowLanes = kLineK / kLaneK;
  static constexpr int kRowsAtOnce = kLogitThreads / kRowLanes;
  static constexpr int kCopies = (kTokens + kExperts) / kRowsAtOnce;

  static __device__ int32_t own_k() { return threadIdx.x % kRowLanes * kLaneK; }
  static __device__ uint32_t own_row(int copy) {
    return copy * kRowsAtOnce + threadIdx.x / kRowLanes;
  }

  Stage* stages_;
  int32_t length_;
  const formats::BFloat16* sources_[kCopies];
};

__global__ void __launch_bounds__(kLogitThreads, 2)
    staged_logits_kernel(const __grid_constant__ Router router) {
  extern __shared__ StagedOperands::Stage stages[];
  constexpr int kAhead = (StagedOperands::kStages - 1) * kLineK;
  const StagedOperands operands(router, stages);
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int32_t k = 0; k < kAhead; k += kLineK) operands.copy(k);

  const int token = ptx::warp() / operands.kWarpsAcross * Large::kTokens;
  const int expert = ptx::warp() % operands.kWarpsAcross * Large::kExperts;
  const int32_t length = router.weight.columns;
  Large::Sums totals = {};
#pragma unroll 1
  for (int32_t k = 0; k < length;) {
    Large::Sums sums = {};
#pragma unroll 1
    for (const int32_t end = min(k + segment_length(length), length); k < end; k += kLineK) {
      ptx::cp_async_wait_group<StagedOperands::kStages - 2>();
      __syncthreads();
      operands.copy(k + kAhead);
#pragma unroll 1
      for (const auto& step : operands.stage_of(k)) {
        uint4 rows[Large::kTokens / 8];
        uint4 weights[Large::kExperts / 8];
        const auto read = [&](auto& fragments, int first_row) {
#pragma unroll
          for (int i = 0; i < sizeof fragments / sizeof(uint4); ++i)
            fragments[i] = step[first_row + 8 * i + ptx::lane() / ptx::kRowLanes]
                               [ptx::lane() % ptx::kRowLanes];
        };
        read(rows, token);
        read(weights, operands.kTokens + expert);
        Large::add_step(sums, rows, weights);
      }
    }
#pragma unroll
    for (int i = 0; i < Large::kSums; ++i) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < Large::kSums; ++i) {
    Large::store(router.choice.logits, blockIdx.x * operands.kTokens + token,
                 blockIdx.y * operands.kExperts + expert, i, totals[i]);
  }
}

constexpr int kChoiceWarps = 4;

template <int kEach>
__global__ void __launch_bounds__(kChoiceWarps* kWarpThreads)
    choice_kernel(const __grid_constant__ Choice settings) {
  const uint32_t token = blockIdx.x * kChoiceWarps + ptx::warp();
  WarpChoice<kEach> choice(settings, token);
  ptx::griddepcontrol_wait();
  if (token >= settings.logits.rows) return;
  choice.load_biases();
  choice.choose();
}

// Larger tiles read less, so they serve as soon as there are enough of them.
void launch_logits(const DeviceScope& scope, const Router& router) {
  const auto grid_for = [&]<class Tile>() {
    return dim3(ceil_div(router.rows.rows, Tile::kTokens),
                ceil_div(router.weight.rows, Tile::kExperts));
  };
  const auto count = [](dim3 grid) { return int64_t{grid.x} * grid.y; };
  const dim3 small = grid_for.operator()<Small>();
  const dim3 staged = grid_for.operator()<StagedOperands>();
  if (count(small) <= scope.sms(0))
    return launch(scope, split_logits_kernel<Small>, {small, kLogitThreads}, router);
  if (count(staged) * 3 < scope.sms(0) || router.weight.rows <= StagedOperands::kExperts / 2)
    return launch(scope, split_logits_kernel<Large>, {grid_for.operator()<Large>(), kLogitThreads},
                  router);
  launch(scope, staged_logits_kernel,
         {staged, kLogitThreads, StagedOperands::kStages * sizeof(StagedOperands::Stage)}, router);
}

}  // namespace

void run(const Router& router, Queue queue) {
  const DeviceScope scope(queue);
  if (try_one_kernel(scope, router)) return;
  if (router.normalize.x.present()) {
    run(router.normalize, queue);
    return run(Router{{}, router.rows, router.weight, router.choice}, queue);
  }
  launch_logits(scope, router);
  visit_experts_each(router.weight.rows, [&]<int kEach>() {
    launch(scope, choice_kernel<kEach>,
           {dim3(ceil_div(router.rows.rows, kChoiceWarps)), kChoiceWarps * kWarpThreads},
           router.choice);
  });
}

}  // namespace ragtile::gpu
