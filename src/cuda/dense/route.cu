// The router's kernels. With few tokens one kernel does all: each block normalizes the tokens and
// multiplies them by eight experts, and the block that ends last makes the choice.
#include "core/knob.hpp"
#include "cuda/dense/choice.cuh"
#include "cuda/dense/logits.cuh"
#include "cuda/dense/normalizer.cuh"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {
namespace {

constexpr int kThreads = kSegments * kWarpThreads;
constexpr int kHeld = Router::kMostNormalizedBlocks * kPieceTeam / kThreads;

using Few = WarpLogits<Router::kMostNormalizedTokens, 8, 16>;
using Some = WarpLogits<16, 16, 8>;
using Many = WarpLogits<32, 32, 4>;

struct Parameters : Router {
  uint32_t* counter;
};

__device__ __forceinline__ int own_warp() {
  return ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
}

// A block's tile, whose segments are one for each warp.
template <class Tile>
class SplitTile {
 public:
  using Partials = float[kSegments][Tile::kSums][kWarpThreads];

  __device__ __forceinline__ explicit SplitTile(const Router& router)
      : router_(router),
        weights_(router.weight, first_expert()),
        begin_(own_warp() * segment_length(router.weight.columns)),
        end_(min(begin_ + segment_length(router.weight.columns), router.weight.columns)) {
    if (first_token() == 0) weights_.prefetch(begin_, end_);
  }

  __device__ __forceinline__ void start() { weights_.load(begin_, end_); }

  __device__ __forceinline__ void finish(const View& all_rows, Partials& partials) {
    typename Tile::Rows rows(all_rows, first_token());
    typename Tile::Sums sums = {};
    Tile::add_segment(sums, rows, weights_, begin_, end_);
#pragma unroll
    for (int i = 0; i < Tile::kSums; ++i) partials[own_warp()][i][ptx::lane()] = sums[i];
    __syncthreads();
    for (int i = own_warp(); i < Tile::kSums; i += kSegments) {
      float total = 0;
#pragma unroll
      for (const auto& segment : partials) total += segment[i][ptx::lane()];
      Tile::store(router_.choice.logits, first_token(), first_expert(), ptx::lane(), i, total);
    }
  }

 private:
  static __device__ uint32_t first_token() { return blockIdx.x * Tile::kTokens; }
  static __device__ uint32_t first_expert() { return blockIdx.y * Tile::kExperts; }

  const Router& router_;
  typename Tile::Weights weights_;
  int32_t begin_;
  int32_t end_;
};

struct FewStorage {
  SplitTile<Few>::Partials partials;
  float squares[Router::kMostNormalizedBlocks];
  // Its rows are padded, to spread them over the banks.
  static constexpr int kPadding = kStepK;
  alignas(
      16) formats::BFloat16 rows[Router::kMostNormalizedBlocks * kBlockK + Few::kTokens * kPadding];
};

// Returns the normalized rows, in shared memory.
__device__ __forceinline__ View normalize(const Router& router, Normalizer<kHeld>& normalizer,
                                          FewStorage& storage) {
  View rows = router.rows.with_dense_rows();
  rows.data = storage.rows;
  rows.row_stride = round_up(rows.columns, kBlockK) + FewStorage::kPadding;
  // Different blocks write the three results.
  normalizer.finish(storage.squares, blockIdx.y == 0, [&](Coordinate at, const RowPiece& piece) {
    if (at.row != kNoRow) piece.store_whole(rows.at<formats::BFloat16>(0, at.row, at.column));
    if (blockIdx.y == gridDim.y - 1) normalizer.store_plain(at, piece);
    if (blockIdx.y == gridDim.y / 2) normalizer.store_fp8(at, piece);
  });
  __syncthreads();
  return rows;
}

template <int kEach>
__global__ void __launch_bounds__(kThreads, 1)
    few_tokens_kernel(const __grid_constant__ Parameters router) {
  extern __shared__ FewStorage shared[];
  const bool normalizes = router.normalize.x.present();
  Normalizer<kHeld> normalizer(router.normalize, 0, router.normalize.x.rows,
                               ceil_div(router.rows.columns, kBlockK));
  SplitTile<Few> tile(router);
  ptx::griddepcontrol_wait();
  normalizer.start();
  tile.start();
  if (normalizes) {
    tile.finish(normalize(router, normalizer, *shared), shared->partials);
  } else {
    tile.finish(router.rows, shared->partials);
  }

  __syncthreads();
  const uint32_t last = gridDim.y - 1;
  const bool is_last = threadIdx.x == 0 && ptx::atomic_inc_acq_rel(router.counter, last) == last;
  const WarpChoice<kEach> choice(router.choice);
  if (__syncthreads_or(is_last) != 0 && own_warp() < router.rows.rows) choice.choose(own_warp());
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    split_logits_kernel(const __grid_constant__ Router router) {
  __shared__ typename SplitTile<Tile>::Partials partials;
  SplitTile<Tile> tile(router);
  ptx::griddepcontrol_wait();
  tile.start();
  tile.finish(router.rows, partials);
}

// A block's warps take different tiles, and share each step's operands through shared memory.
constexpr int kWarpsAcross = 4;
constexpr int kManyTokens = kSegments / kWarpsAcross * Many::kTokens;
constexpr int kManyExperts = kWarpsAcross * Many::kExperts;
constexpr int kManyStages = 7;

struct ManyStage {
  uint4 pieces[(kManyTokens + kManyExperts) * ptx::kRowLanes];  // the tokens, and then the experts
};

__global__ void __launch_bounds__(kThreads, 2)
    many_logits_kernel(const __grid_constant__ Router router) {
  extern __shared__ ManyStage stages[];
  constexpr int kRowsAtOnce = kThreads / ptx::kRowLanes;
  static_assert(kRowsAtOnce == kManyTokens);
  const int32_t own_k = threadIdx.x % ptx::kRowLanes * kLaneK;
  const auto source_of = [&](const View& matrix, uint32_t first) {
    const uint32_t row = ::min(first + threadIdx.x / ptx::kRowLanes, matrix.rows - 1U);
    return matrix.with_dense_rows().at<formats::BFloat16>(0, row, own_k);
  };
  const uint32_t token = blockIdx.x * kManyTokens;
  const uint32_t expert = blockIdx.y * kManyExperts;
  const formats::BFloat16* const sources[] = {source_of(router.rows, token),
                                              source_of(router.weight, expert),
                                              source_of(router.weight, expert + kRowsAtOnce)};
  const int32_t length = router.weight.columns;
  const auto copy = [&](int32_t k, int stage) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      ptx::cp_async_if(k < length,
                       ptx::shared_address(&stages[stage].pieces[i * kThreads + threadIdx.x]),
                       sources[i] + k, k + own_k >= length);
    }
    ptx::cp_async_commit_group();
  };
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int stage = 0; stage < kManyStages - 1; ++stage) copy(stage * kStepK, stage);

  const int own_token = own_warp() / kWarpsAcross * Many::kTokens;
  const int own_expert = own_warp() % kWarpsAcross * Many::kExperts;
  Many::Sums totals = {};
  int stage = 0;
#pragma unroll 1
  for (int32_t k = 0; k < length;) {
    Many::Sums sums = {};
#pragma unroll 1
    for (const int32_t end = min(k + segment_length(length), length); k < end; k += kStepK) {
      ptx::cp_async_wait_group<kManyStages - 2>();
      __syncthreads();
      copy(k + (kManyStages - 1) * kStepK, stage == 0 ? kManyStages - 1 : stage - 1);
      const uint4* const own = stages[stage].pieces + ptx::lane();
      uint4 rows[Many::kTokens / 8];
      uint4 weights[Many::kExperts / 8];
#pragma unroll
      for (int i = 0; i < Many::kTokens / 8; ++i)
        rows[i] = own[(own_token + 8 * i) * ptx::kRowLanes];
#pragma unroll
      for (int i = 0; i < Many::kExperts / 8; ++i)
        weights[i] = own[(kManyTokens + own_expert + 8 * i) * ptx::kRowLanes];
      Many::add_step(sums, rows, weights);
      stage = stage == kManyStages - 1 ? 0 : stage + 1;
    }
#pragma unroll
    for (int i = 0; i < Many::kSums; ++i) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < Many::kSums; ++i)
    Many::store(router.choice.logits, token + own_token, expert + own_expert, ptx::lane(), i,
                totals[i]);
}

constexpr int kChoiceWarps = 4;

template <int kEach>
__global__ void __launch_bounds__(kChoiceWarps* kWarpThreads)
    choice_kernel(const __grid_constant__ Choice choice) {
  ptx::griddepcontrol_wait();
  const uint32_t token = blockIdx.x * kChoiceWarps + own_warp();
  if (token < choice.logits.rows) WarpChoice<kEach>(choice).choose(token);
}

dim3 grid_for(const Router& router, int tokens, int experts) {
  return dim3(ceil_div(router.rows.rows, tokens), ceil_div(router.weight.rows, experts));
}

void launch_logits(const DeviceScope& scope, const Router& router) {
  const auto count = [](dim3 grid) { return int64_t{grid.x} * grid.y; };
  const dim3 some = grid_for(router, Some::kTokens, Some::kExperts);
  const dim3 whole = grid_for(router, kManyTokens, kManyExperts);
  if (count(some) <= scope.sms(0) * knob("K_SOME", 1))
    return launch(scope, split_logits_kernel<Some>, {some, kThreads}, router);
  if (count(whole) * knob("K_MANY", 3) >= scope.sms(0) && router.weight.rows > 2 * Many::kExperts)
    return launch(scope, many_logits_kernel, {whole, kThreads, kManyStages * sizeof(ManyStage)},
                  router);
  launch(scope, split_logits_kernel<Many>,
         {grid_for(router, Many::kTokens, Many::kExperts), kThreads}, router);
}

}  // namespace

void run(const Router& router, Queue queue) {
  const DeviceScope scope(queue);
  visit_experts_each(router.weight.rows, [&]<int kEach>() {
    if (router.rows.rows <= Few::kTokens) {
      const Parameters parameters{router, scope.context().counters.for_launch(scope.stream())};
      return launch(scope, few_tokens_kernel<kEach>,
                    {grid_for(router, Few::kTokens, Few::kExperts), kThreads, sizeof(FewStorage)},
                    parameters);
    }
    launch_logits(scope, router);
    launch(scope, choice_kernel<kEach>,
           {dim3(ceil_div(router.rows.rows, kChoiceWarps)), kChoiceWarps * kWarpThreads},
           router.choice);
  });
}

}  // namespace ragtile::gpu
