#pragma once

#include "cuda/ptx/threads.cuh"
#include "schedule/products.hpp"

namespace ragtile::gpu {

// Writes the rows that no tile does: zeros in spare rows, or NaN everywhere if the groups are bad.
// The first kWarps warps of every block call it.
template <class Out, GemmProduct Product, int kWarps>
__device__ __forceinline__ void fill_uncomputed_rows(const GemmProblem& problem, bool valid,
                                                     int warp) {
  if (valid && !problem.zero_tail) return;
  const uint32_t word = valid ? 0 : 0x7FFF'7FFF;  // NaN in every type
  const uint4 chunk = {word, word, word, word};
  const View& out = problem.out;
  const uint32_t rows = Product::kKGrouped ? out.matrices * out.rows : out.rows;
  const uint32_t first = valid ? problem.groups.first_spare_candidate() : 0;
  for (uint32_t row = first + blockIdx.x * kWarps + warp; row < rows; row += gridDim.x * kWarps) {
    if (valid && !problem.groups.is_spare(static_cast<int32_t>(row))) continue;
    const auto fill = [&]<class Piece>(Piece piece) {
      Out* const start = Product::kKGrouped ? out.at<Out>(row / out.rows, row % out.rows, 0)
                                            : out.at<Out>(0, row, 0);
      auto* pieces = reinterpret_cast<Piece*>(start);
      const int count = out.columns / static_cast<int>(sizeof(Piece) / sizeof(Out));
      for (int i = ptx::lane(); i < count; i += kWarpThreads) pieces[i] = piece;
    };
    if (has_whole_vectors(out)) {
      fill(chunk);
    } else {
      fill(reinterpret_cast<const Out&>(chunk));
    }
  }
}

}  // namespace ragtile::gpu
