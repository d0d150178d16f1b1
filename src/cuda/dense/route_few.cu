// The whole router for few tokens, in one kernel. Each block normalizes the tokens and multiplies
// them by some of the experts. One block then makes the choice: the first of a cluster, to which
// the others send their logits, or else the block that ends last.
#include "cuda/dense/choice.cuh"
#include "cuda/dense/logits.cuh"
#include "cuda/dense/normalizer.cuh"
#include "cuda/dense/route.hpp"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {
namespace {

constexpr int kHeld = Router::kMostNormalizedBlocks * kPieceTeam / kLogitThreads;
constexpr int kMostClusterBlocks = 16;

using Tile = WarpLogits<Router::kFewTokens, 8, 16>;

struct Parameters : Router {
  uint32_t* counter;
};

struct Storage {
  static constexpr int kRowPadding = kStepK;  // spreads the rows over the banks

  SplitTile<Tile>::Partials partials;
  float logits[Tile::kTokens][kMostClusterBlocks * Tile::kExperts];  // of the whole cluster
  ptx::Mbarrier logits_full;
  uint32_t rank;  // in the order in which the blocks end
  float squares[Router::kMostNormalizedBlocks];
  alignas(16)
      formats::BFloat16 rows[Router::kMostNormalizedBlocks * kBlockK + Tile::kTokens * kRowPadding];
};

// A block's logits.
class Product {
 public:
  // It comes before the wait for the previous kernel.
  __device__ __forceinline__ Product(const Router& router, Storage& storage)
      : router_(router),
        storage_(storage),
        k_blocks_(ceil_div(router.rows.columns, kBlockK)),
        normalizer_(router.normalize, 0, router.normalize.x.rows, k_blocks_, kLogitThreads),
        tile_(router.weight, 0, blockIdx.x * Tile::kExperts) {}

  __device__ __forceinline__ void start() {
    normalizer_.start();
    tile_.start();
  }

  // Calls `take` as SplitTile does.
  __device__ __forceinline__ void finish(auto take) {
    View rows = router_.rows.with_dense_rows();
    if (router_.normalize.x.present()) {
      rows.data = storage_.rows;
      rows.row_stride = k_blocks_ * kBlockK + storage_.kRowPadding;
      normalizer_.finish(
          storage_.squares, blockIdx.x == gridDim.x / 2, [&](Coordinate at, const RowPiece& piece) {
            if (at.row != kNoRow)
              piece.store_whole(
                  &storage_.rows[at.row * static_cast<uint32_t>(rows.row_stride) + at.column]);
          });
      __syncthreads();
    }
    tile_.finish(rows, storage_.partials, take);
  }

  // The choice does not need these, so they come last, and from a block that does not make it.
  __device__ __forceinline__ void store_normalized() const {
    normalizer_.revisit([&](Coordinate at, const RowPiece& piece) {
      normalizer_.store_plain(at, piece);
      normalizer_.store_fp8(at, piece);
    });
  }

 private:
  const Router& router_;
  Storage& storage_;
  int32_t k_blocks_;
  Normalizer<kHeld> normalizer_;
  SplitTile<Tile> tile_;
};

template <int kEach>
__global__ void __launch_bounds__(kLogitThreads, 1)
    cluster_kernel(const __grid_constant__ Parameters router) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ Storage storage[];
  ptx::Mbarrier& full = storage->logits_full;
  const int tokens = router.rows.rows;
  const int warp = ptx::warp();
  const bool chooses = blockIdx.x == 0 && warp < tokens;
  Product product(router, *storage);
  WarpChoice<kEach> choice(router.choice, warp);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    full.init(1);
    full.arrive_expect_tx(tokens * gridDim.x * Tile::kExperts * sizeof(float));
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  ptx::barrier_cluster<kMostClusterBlocks>();
  ptx::griddepcontrol_wait();
  product.start();
  if (chooses) choice.load_biases();
  product.finish([&](int index, float logit) {
    const int token = Tile::token_of(index);
    const uint32_t expert = blockIdx.x * Tile::kExperts + Tile::expert_of(index);
    if (token < tokens) full.st_async(0, &storage->logits[token][expert], logit);
  });
  if (blockIdx.x == gridDim.x - 1) product.store_normalized();
  if (!chooses) return;
  full.wait(0);
  choice.choose([&](uint32_t expert) { return storage->logits[warp][expert]; });
#endif
}

template <int kEach>
__global__ void __launch_bounds__(kLogitThreads, 1)
    last_block_kernel(const __grid_constant__ Parameters router) {
  extern __shared__ Storage storage[];
  Product product(router, *storage);
  ptx::griddepcontrol_wait();
  product.start();
  product.finish([&](int index, float logit) {
    Tile::store(router.choice.logits, 0, blockIdx.x * Tile::kExperts, index, logit);
  });
  __syncthreads();
  const uint32_t last = gridDim.x - 1;
  if (threadIdx.x == 0) storage->rank = ptx::atomic_inc_acq_rel(router.counter, last);
  WarpChoice<kEach> choice(router.choice, ptx::warp());
  choice.load_biases();
  __syncthreads();
  if (storage->rank == 0) product.store_normalized();
  if (storage->rank == last && ptx::warp() < router.rows.rows) choice.choose();
}

}  // namespace

void launch_few_tokens(const DeviceScope& scope, const Router& router) {
  const int blocks = ceil_div(router.weight.rows, Tile::kExperts);
  visit_experts_each(router.weight.rows, [&]<int kEach>() {
    if constexpr (kEach * kWarpThreads <= kMostClusterBlocks * Tile::kExperts) {
      const LaunchShape shape{dim3(blocks), kLogitThreads, sizeof(Storage), blocks};
      if (blocks > 1 && scope.gemm_kernels() == GemmKernels::kHopper &&
          largest_cluster(scope, reinterpret_cast<const void*>(cluster_kernel<kEach>), shape) >=
              blocks)
        return launch(scope, cluster_kernel<kEach>, shape, {router});
    }
    launch(scope, last_block_kernel<kEach>, {dim3(blocks), kLogitThreads, sizeof(Storage)},
           {router, scope.context().counters.for_launch(scope.stream())});
  });
}

}  // namespace ragtile::gpu
