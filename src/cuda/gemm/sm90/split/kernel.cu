// The split kernel, for dense products of few rows; see tile.cuh.
#include "cuda/gemm/dispatch.hpp"
#include "cuda/gemm/sm90/split/bf16_rows.cuh"
#include "cuda/gemm/sm90/split/fp8_rows.cuh"

namespace ragtile::gpu::sm90 {
namespace split {
namespace {

template <class Family>
struct Launch {
  Descriptors descriptors;
  typename Family::Parameters parameters;
};

// The weights are on their way before the rows are prepared, which hides the time of that.
template <class Family>
__global__ void __launch_bounds__(kThreads, Family::kBlocksPerSm)
    split_gemm_kernel(const __grid_constant__ Launch<Family> launch) {
  extern __shared__ Box<8> shared[];
  const Problem& problem = launch.parameters.problem;
  if (threadIdx.x == kThreads - 1) {
    ptx::prefetch_tensormap(launch.descriptors.weights);
    if (!problem.prepares_rows()) ptx::prefetch_tensormap(launch.descriptors.rows);
  }
  Normalizer<kHeld> normalizer(problem.normalize, 0, problem.normalize.x.rows,
                               launch.parameters.k_blocks, kThreads);
  Family family(launch.parameters, launch.descriptors, shared);
  ptx::fence_mbarrier_init();
  prefetch_weights(problem);
  __syncthreads();
  ptx::griddepcontrol_wait();
  normalizer.start();
  family.start();
  normalizer.finish(family.squares(), blockIdx.x == 0,
                    [&](Coordinate at, const RowPiece& piece) { family.put(at, piece); });
  family.finish();
}

// It serves only if all its blocks can run at once.
template <class Family>
bool try_family(const DeviceScope& scope, const Problem& problem) {
  const typename Family::Parameters parameters(problem);
  const int blocks = ceil_div(problem.out.columns, kColumns);
  const int on_each_sm = ceil_div(blocks, scope.sms(0));
  if (on_each_sm > Family::kBlocksPerSm ||
      parameters.shared_bytes() > most_shared_bytes(on_each_sm))
    return false;
  // Once the rows are ready, the single-wave kernel fills the GPU with fewer blocks.
  if (on_each_sm > 1 && !problem.prepares_rows() && is_undecoded(problem.weights)) return false;
  // Beyond this, a kernel of its own prepares the rows sooner than each block does.
  if (problem.normalize.x.rows * parameters.k_blocks > kMostPreparedBlocks) return false;
  const auto bytes = static_cast<int>(parameters.shared_bytes());
  launch(scope, split_gemm_kernel<Family>,
         {dim3(blocks), kThreads, streaming::evenly_spread(bytes, blocks, scope.sms(0))},
         {{problem, Family::kBoxRows}, parameters});
  return true;
}

template <int kRows>
bool try_height(const DeviceScope& scope, const Problem& problem) {
  bool served = false;
  visit_pair(problem.formats(), [&]<class Rows, class Format>(Rows, Format) {
    if constexpr (std::same_as<Rows, formats::BFloat16>) {
      served = try_family<Bf16Rows<kRows, Format>>(scope, problem);
    } else if constexpr (std::same_as<typename Format::Element, formats::E4M3>) {
      served = try_family<Fp8Rows<kRows>>(scope, problem);
    }
  });
  return served;
}

}  // namespace
}  // namespace split

bool try_split_kernel(const DeviceScope& scope, const MGroupedGemm& gemm,
                      const Normalize& normalize) {
  using namespace split;
  if (gemm.groups.kind != Groups::Kind::kWhole || gemm.max_sms > 0 || gemm.b.empty() ||
      gemm.out.empty() || gemm.out.rows > kMostRows)
    return false;
  const Problem problem(gemm, normalize);
  if (problem.prepares_rows() && !normalize.can_ride()) return false;
  return gemm.out.rows <= ptx::kMmaN ? try_height<ptx::kMmaN>(scope, problem)
                                     : try_height<kMostRows>(scope, problem);
}

}  // namespace ragtile::gpu::sm90
