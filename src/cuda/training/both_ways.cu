// Quantizes plain rows both ways, where they lie or gathered from their tokens.
#include "cuda/training/patch_quantizer.cuh"

namespace ragtile::gpu {
namespace {

// A gather reads each token many times. Going down the columns, it finds them in the L2.
template <bool kGathers>
struct Parameters {
  BothWaysProblem problem;
  PatchBlocks<kGathers> blocks;
};

template <class Input>
__device__ __forceinline__ void gather(const BothWaysProblem& problem, const Patch& patch,
                                       Coordinate first, PatchValues<Input>& values) {
  const int rows = patch.band.rows - static_cast<int>(first.row);
  const int own_row = ptx::lane() % kRowsEach;
  const int32_t own_token =
      own_row < rows ? problem.row_tokens[patch.band.row + first.row + own_row] : 0;
  uint32_t tokens[kRowsEach];
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row) tokens[row] = __shfl_sync(kAllLanes, own_token, row);
  values.gather(problem.x, tokens, rows, patch.column + first.column);
}

// The other types need more registers, so the compiler chooses.
template <class Input>
constexpr int kBlocksPerSm = std::is_same_v<Input, formats::BFloat16> ? 4 : 0;

template <class Input, bool kGathers>
__global__ void __launch_bounds__(kPatchThreads, kBlocksPerSm<Input>)
    both_ways_kernel(const __grid_constant__ Parameters<kGathers> parameters) {
  extern __shared__ PatchShared shared[];
  const BothWaysProblem& problem = parameters.problem;
  ptx::griddepcontrol_wait();
  if (!parameters.blocks.has_patch()) return;
  const Patch patch = parameters.blocks.own(problem.patches);
  const int warp = own_warp();
  PatchValues<Input> values;
  if constexpr (kGathers) {
    gather(problem, patch, first_held(warp), values);
  } else {
    values.load(patch.of(problem.x), first_held(warp));
  }
  PatchQuantizer<Input, !kGathers>(values, problem.copies, patch, *shared, warp).run();
}

template <bool kGathers>
void launch_both_ways(const BothWaysProblem& problem, Queue queue) {
  const Parameters<kGathers> parameters{problem, PatchBlocks<kGathers>(problem.patches)};
  visit_float(problem.x.dtype, [&]<class Input>(Input) {
    launch(DeviceScope(queue), both_ways_kernel<Input, kGathers>, parameters.blocks.shape(),
           parameters);
  });
}

}  // namespace

void run(const BothWaysProblem& problem, Queue queue) {
  problem.row_tokens != nullptr ? launch_both_ways<true>(problem, queue)
                                : launch_both_ways<false>(problem, queue);
}

}  // namespace ragtile::gpu
