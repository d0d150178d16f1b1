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
constexpr int kHeld = 4;
constexpr int kMostPreparedBlocks = kHeld * kThreads / kPieceTeam;

struct Problem : StreamingGemm {
  Normalize normalize;  // if its `x` is present, each block makes the rows from that
  int32_t early_bytes;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool prepares_rows() const { return normalize.x.present(); }
};

__device__ __forceinline__ int own_warp() {
  return ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
}

__device__ __forceinline__ uint32_t first_column() { return blockIdx.x * kColumns; }

// Columns past the last stand for the last.
__device__ __forceinline__ uint32_t weight_row(const Problem& problem, uint32_t column) {
  return ::min(first_column() + column, problem.weights.data.rows - 1U);
}

__device__ __forceinline__ const char* weights_of(const Problem& problem, uint32_t column) {
  return problem.weights.data.at<char>(0, weight_row(problem, column), 0);
}

// Asks the L2 for a range of bytes in each of the tile's weight rows. `member` is one of kTeam.
template <int kTeam>
__device__ __forceinline__ void prefetch_weights(const Problem& problem, uint32_t member,
                                                 int32_t begin, int32_t end) {
  constexpr int kRowLanes = kTeam / kColumns;
  const char* const row = weights_of(problem, member / kRowLanes);
  end = min(end, problem.weights.data.columns);
#pragma unroll 1
  for (int32_t byte = begin + member % kRowLanes * 128; byte < end; byte += kRowLanes * 128)
    ptx::prefetch_to_l2(row + byte);
}

// Copies 16 bytes of a row, with zeros for those past its end.
__device__ __forceinline__ void copy_piece(uint32_t target, const char* row, int32_t byte,
                                           int32_t row_bytes) {
  ptx::cp_async_partial(target, row + byte, max(min(row_bytes - byte, 16), 0));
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
