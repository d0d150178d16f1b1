#pragma once

#include "cuda/gemm/rings.cuh"
#include "plan/kernel_choice.hpp"

namespace ragtile::gpu {

// Writes the rows that no tile does: zeros in spare rows, or NaN everywhere if the groups are bad.
template <class Out, class Product>
__device__ __forceinline__ void fill_other_rows(const plan::GemmProblem& problem, bool valid,
                                                int warp) {
  if (valid && !problem.zero_tail) return;
  const uint32_t word = valid ? 0 : 0x7FFF'7FFF;  // NaN in every type
  const uint4 chunk = {word, word, word, word};
  const plan::View& out = problem.out;
  const uint32_t rows = Product::kRaggedDepth ? out.matrices * out.rows : out.rows;
  const uint32_t first = valid ? problem.groups.first_spare_candidate() : 0;
  for (uint32_t row = first + blockIdx.x * kConsumerWarps + warp; row < rows;
       row += gridDim.x * kConsumerWarps) {
    if (valid && !problem.groups.is_spare(static_cast<int32_t>(row))) continue;
    const auto fill = [&]<class Piece>(Piece piece) {
      Out* const start = Product::kRaggedDepth ? out.at<Out>(row / out.rows, row % out.rows, 0)
                                               : out.at<Out>(0, row, 0);
      auto* pieces = reinterpret_cast<Piece*>(start);
      const int count = out.columns / static_cast<int>(sizeof(Piece) / sizeof(Out));
      for (int i = ptx::lane(); i < count; i += kWarpThreads) pieces[i] = piece;
    };
    if (plan::has_whole_vectors(out)) {
      fill(chunk);
    } else {
      fill(reinterpret_cast<const Out&>(chunk));
    }
  }
}

}  // namespace ragtile::gpu
