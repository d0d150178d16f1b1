// The whole router for few tokens, in one kernel. Each block normalizes some tokens and multiplies
// them by some of the experts. One block then makes their choice: the first of a cluster, to which
// the others send their logits, or else the block that ends last.
#include "cuda/dense/choice.cuh"
#include "cuda/dense/logits.cuh"
#include "cuda/dense/normalizer.cuh"
#include "cuda/dense/route.hpp"
#include "cuda/ptx/shared.cuh"

namespace ragtile::gpu {
namespace {

constexpr int kMostTokens = 8;             // of a block
constexpr int kMostNormalizedBlocks = 64;  // k blocks, of all its tokens
constexpr int kHeld = kMostNormalizedBlocks * kPieceTeam / kLogitThreads;
constexpr int kMostClusterBlocks = 16;

using Tile = WarpLogits<kMostTokens, 8, 16>;

struct Parameters : Router {
  int32_t tokens_each;  // for each row of the grid
  uint32_t* counter;

  [[nodiscard]] __device__ int32_t first_token() const {
    return static_cast<int32_t>(blockIdx.y) * tokens_each;
  }
  [[nodiscard]] __device__ int32_t tokens() const {
    return min(rows.rows - first_token(), tokens_each);
  }
};

struct Storage {
  static constexpr int kRowPadding = kStepK;  // spreads the rows over the banks

  SplitTile<Tile>::Partials partials;
  float logits[Tile::kTokens][kMostClusterBlocks * Tile::kExperts];  // of the whole cluster
  ptx::Mbarrier logits_full;
  uint32_t rank;  // in the order in which the blocks end
  float squares[kMostNormalizedBlocks];
  alignas(16) formats::BFloat16 rows[kMostNormalizedBlocks * kBlockK + Tile::kTokens * kRowPadding];
};

// A block's logits.
class Product {
 public:
  // It comes before the wait for the previous kernel.
  __device__ __forceinline__ Product(const Parameters& router, Storage& storage)
      : router_(router),
        storage_(storage),
        k_blocks_(ceil_div(router.rows.columns, kBlockK)),
        normalizer_(router.normalize, router.first_token(),
                    router.normalize.x.present() ? router.tokens() : 0, k_blocks_, kLogitThreads),
        tile_(router.weight, 0, blockIdx.x * Tile::kExperts) {}

  __device__ __forceinline__ void start() {
    normalizer_.start();
    tile_.start();
  }

  // Calls `take` as SplitTile does.
  __device__ __forceinline__ void finish(auto take) {
    View rows = router_.rows.with_dense_rows();
    rows.data = rows.at<formats::BFloat16>(0, router_.first_token(), 0);
    rows.rows = router_.tokens();
    if (router_.normalize.x.present()) {
      rows.data = storage_.rows;
      rows.row_stride = k_blocks_ * kBlockK + storage_.kRowPadding;
      const auto keep = [&](Coordinate at, const RowPiece& piece) {
        const uint32_t row = at.row - router_.first_token();
        if (at.row != kNoRow)
          piece.store_whole(
              &storage_.rows[row * static_cast<uint32_t>(rows.row_stride) + at.column]);
      };
      normalizer_.finish(storage_.squares, blockIdx.x == gridDim.x / 2, keep);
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
  const Parameters& router_;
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
  const int tokens = router.tokens();
  const int warp = ptx::warp();
  const bool chooses = blockIdx.x == 0 && warp < tokens;
  Product product(router, *storage);
  WarpChoice<kEach> choice(router.choice, router.first_token() + warp);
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

// How many tokens a block can take.
int32_t most_tokens(const Router& router) {
  if (!router.normalize.x.present()) return kMostTokens;
  if (!router.normalize.can_ride()) return 0;
  return min(kMostNormalizedBlocks / ceil_div(router.rows.columns, kBlockK), kMostTokens);
}

// The tokens are divided among as many clusters as can run at once.
template <int kEach>
bool try_clusters(const DeviceScope& scope, const Router& router, int blocks) {
  const int32_t tokens = router.rows.rows;
  if (blocks == 1 || scope.gemm_kernels() != GemmKernels::kHopper ||
      tokens > scope.sms(0) / blocks * most_tokens(router))
    return false;
  LaunchShape shape{dim3(blocks), kLogitThreads, sizeof(Storage), blocks};
  const int clusters =
      min(resident_clusters(scope, reinterpret_cast<const void*>(cluster_kernel<kEach>), shape),
          scope.sms(0) / blocks);
  if (tokens > clusters * most_tokens(router)) return false;
  const int32_t tokens_each = ceil_div(tokens, clusters);
  shape.grid.y = ceil_div(tokens, tokens_each);
  launch(scope, cluster_kernel<kEach>, shape, {router, tokens_each});
  return true;
}

}  // namespace

bool try_one_kernel(const DeviceScope& scope, const Router& router) {
  const int blocks = ceil_div(router.weight.rows, Tile::kExperts);
  bool served = false;
  visit_experts_each(router.weight.rows, [&]<int kEach>() {
    if constexpr (kEach * kWarpThreads <= kMostClusterBlocks * Tile::kExperts)
      served = try_clusters<kEach>(scope, router, blocks);
    if (served || router.rows.rows > most_tokens(router)) return;
    launch(scope, last_block_kernel<kEach>, {dim3(blocks), kLogitThreads, sizeof(Storage)},
           {router, router.rows.rows, scope.context().counters.for_launch(scope.stream())});
    served = true;
  });
  return served;
}

}  // namespace ragtile::gpu
