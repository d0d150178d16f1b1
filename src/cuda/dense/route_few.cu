// The whole router for few tokens, in one kernel. Each block normalizes the tokens and multiplies
// them by some of the experts. One block then makes the choice: the first of a cluster, which reads
// the others' shared memory, or else the block that ends last.
#include "cuda/dense/choice.cuh"
#include "cuda/dense/logits.cuh"
#include "cuda/dense/normalizer.cuh"
#include "cuda/dense/route.hpp"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {
namespace {

constexpr int kHeld = Router::kMostNormalizedBlocks * kPieceTeam / kLogitThreads;
constexpr int kMostClusterBlocks = 8;

using InCluster = WarpLogits<Router::kFewTokens, 16, 8>;
using Alone = WarpLogits<Router::kFewTokens, 8, 16>;

struct Parameters : Router {
  uint32_t* counter;
};

template <class Tile>
struct Storage {
  static constexpr int kRowPadding = kStepK;  // spreads the rows over the banks

  typename SplitTile<Tile>::Partials partials;
  uint32_t logits[ptx::kMmaM][Tile::kExperts];
  float squares[Router::kMostNormalizedBlocks];
  alignas(16)
      formats::BFloat16 rows[Router::kMostNormalizedBlocks * kBlockK + Tile::kTokens * kRowPadding];
};

// Calls `take(index, logit)` as SplitTile does.
template <class Tile>
__device__ __forceinline__ void multiply(const Router& router, Storage<Tile>& storage,
                                         auto after_start, auto take) {
  const int32_t k_blocks = ceil_div(router.rows.columns, kBlockK);
  Normalizer<kHeld> normalizer(router.normalize, 0, router.normalize.x.rows, k_blocks);
  SplitTile<Tile> tile(router.weight, 0, blockIdx.x * Tile::kExperts);
  ptx::griddepcontrol_wait();
  normalizer.start();
  tile.start();
  after_start();
  View rows = router.rows.with_dense_rows();
  if (router.normalize.x.present()) {
    rows.data = storage.rows;
    rows.row_stride = k_blocks * kBlockK + storage.kRowPadding;
    // Different blocks write the three results.
    normalizer.finish(storage.squares, blockIdx.x == 0, [&](Coordinate at, const RowPiece& piece) {
      if (at.row != kNoRow) piece.store_whole(rows.at<formats::BFloat16>(0, at.row, at.column));
      if (blockIdx.x == gridDim.x - 1) normalizer.store_plain(at, piece);
      if (blockIdx.x == gridDim.x / 2) normalizer.store_fp8(at, piece);
    });
    __syncthreads();
  }
  tile.finish(rows, storage.partials, take);
}

template <int kEach>
__global__ void __launch_bounds__(kLogitThreads, 1)
    cluster_kernel(const __grid_constant__ Parameters router) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ Storage<InCluster> in_cluster[];
  auto& logits = in_cluster->logits;
  WarpChoice<kEach> choice(router.choice);
  multiply(
      router, *in_cluster, [&] { choice.load_biases(); },
      [&](int index, float logit) {
        logits[InCluster::token_of(index)][InCluster::expert_of(index)] = bits_of(logit);
      });
  ptx::barrier_cluster_shared();
  if (blockIdx.x == 0 && ptx::warp() < router.rows.rows) {
    choice.choose(ptx::warp(), [&](uint32_t expert) {
      return float_of(ptx::ld_shared_cluster(logits[ptx::warp()][expert % InCluster::kExperts],
                                             static_cast<int>(expert / InCluster::kExperts)));
    });
  }
  ptx::barrier_cluster<kMostClusterBlocks>();  // a block must outlive those reads
#endif
}

template <int kEach>
__global__ void __launch_bounds__(kLogitThreads, 1)
    last_block_kernel(const __grid_constant__ Parameters router) {
  extern __shared__ Storage<Alone> alone[];
  multiply(
      router, *alone, [] {},
      [&](int index, float logit) {
        Alone::store(router.choice.logits, 0, blockIdx.x * Alone::kExperts, index, logit);
      });
  __syncthreads();
  const uint32_t last = gridDim.x - 1;
  const bool is_last = threadIdx.x == 0 && ptx::atomic_inc_acq_rel(router.counter, last) == last;
  WarpChoice<kEach> choice(router.choice);
  choice.load_biases();
  if (__syncthreads_or(is_last) != 0 && ptx::warp() < router.rows.rows) choice.choose(ptx::warp());
}

}  // namespace

void launch_few_tokens(const DeviceScope& scope, const Router& router) {
  const int32_t experts = router.weight.rows;
  visit_experts_each(experts, [&]<int kEach>() {
    if constexpr (kEach * kWarpThreads <= kMostClusterBlocks * InCluster::kExperts) {
      const int blocks = ceil_div(experts, InCluster::kExperts);
      const LaunchShape shape{dim3(blocks), kLogitThreads, sizeof(Storage<InCluster>), blocks};
      if (scope.gemm_kernels() == GemmKernels::kHopper &&
          largest_cluster(scope, reinterpret_cast<const void*>(cluster_kernel<kEach>), shape) >=
              blocks)
        return launch(scope, cluster_kernel<kEach>, shape, {router});
    }
    launch(scope, last_block_kernel<kEach>,
           {dim3(ceil_div(experts, Alone::kExperts)), kLogitThreads, sizeof(Storage<Alone>)},
           {router, scope.context().counters.for_launch(scope.stream())});
  });
}

}  // namespace ragtile::gpu
