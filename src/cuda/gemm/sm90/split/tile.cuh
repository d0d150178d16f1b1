// What both families of the split kernel share. A block has one tile, of 16 weight rows by all of
// up to 16 rows, so that a narrow product still fills the GPU. Its four warps divide K, but the
// sums are made in K's order, so the bits are those of the other kernels.
#pragma once

#include "cuda/dense/normalizer.cuh"
#include "cuda/gemm/sm90/streaming/record_loader.cuh"

namespace ragtile::gpu::sm90::split {

constexpr int kColumns = ptx::kMmaM;
constexpr int kThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kMostRows = 16;

// A block can normalize or quantize this many k blocks, of all its rows.
constexpr int kHeld = 2;
constexpr int kMostPreparedBlocks = kHeld * kThreads / kPieceTeam;

struct Problem : StreamingGemm {
  Problem(const MGroupedGemm& gemm, const Normalize& normalize)
      : StreamingGemm(dense(gemm)), normalize(normalize) {}

  [[nodiscard]] RAGTILE_HOST_DEVICE bool prepares_rows() const { return normalize.x.present(); }

  Normalize normalize;  // if its `x` is present, each block makes the rows from that
  // Of each weight row. In all, that is what memory gives without delaying the previous kernel.
  int32_t early_bytes = min((3 << 20) / out.columns, weights.data.columns / 2);
};

// The host makes these only once it has chosen this kernel.
struct Descriptors {
  Descriptors(const Problem& problem, int box_rows)
      : weights(describe(problem.weights.data, kColumns)),
        rows(problem.prepares_rows() ? CUtensorMap{} : describe(problem.a, box_rows)),
        policy(policy_for(problem.weights.data)) {}

  __device__ void load_weights(void* box, int32_t byte, ptx::Mbarrier& full) const {
    ptx::tma_load(box, weights, {byte, static_cast<int32_t>(blockIdx.x * kColumns)}, full, policy);
  }

  CUtensorMap weights;
  CUtensorMap rows;
  ptx::EvictionPolicy policy;
};

__device__ __forceinline__ uint32_t first_column() { return blockIdx.x * kColumns; }

// Columns past the last stand for the last.
__device__ __forceinline__ uint32_t weight_row(const Problem& problem, uint32_t column) {
  return ::min(first_column() + column, problem.weights.data.rows - 1U);
}

// Asks the L2 for the start of the tile's weight rows, while the previous kernel still runs.
__device__ __forceinline__ void prefetch_weights(const Problem& problem) {
  constexpr int kRowLanes = kThreads / kColumns;
  const View& data = problem.weights.data;
  const char* const row = data.at<char>(0, weight_row(problem, threadIdx.x / kRowLanes), 0);
#pragma unroll 1
  for (int32_t byte = threadIdx.x % kRowLanes * 128; byte < problem.early_bytes;
       byte += kRowLanes * 128)
    ptx::prefetch_to_l2(row + byte);
}

__device__ __forceinline__ float load_bias(const Problem& problem, uint32_t column, float none) {
  return problem.bias.present() ? load_float(problem.bias, 0, 0, weight_row(problem, column))
                                : none;
}

__device__ __forceinline__ void store(const Problem& problem, uint32_t row, uint32_t column,
                                      float value) {
  const View out = problem.out.with_dense_rows();
  if (row >= out.rows || first_column() + column >= out.columns) return;
  visit_float(out.dtype, [&]<class Out>(Out) {
    *out.at<Out>(0, row, first_column() + column) = gpu::streaming::rounded<Out>(value);
  });
}

}  // namespace ragtile::gpu::sm90::split
