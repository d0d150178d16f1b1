#include "cuda/training/patch_quantizer.cuh"

namespace ragtile::gpu {
namespace {

struct Parameters {
  BothWaysProblem problem;
  PatchBlocks<> blocks;
};

// The other types need more registers, so the compiler chooses.
template <class Input>
constexpr int kBlocksPerSm = std::is_same_v<Input, formats::BFloat16> ? 4 : 0;

template <class Input>
__global__ void __launch_bounds__(kPatchThreads, on_hopper(kBlocksPerSm<Input>))
    both_ways_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ PatchShared shared[];
  const BothWaysProblem& problem = parameters.problem;
  ptx::griddepcontrol_wait();
  if (!parameters.blocks.has_patch()) return;
  const Patch patch = parameters.blocks.first(problem.patches);
  const int warp = own_warp();
  PatchValues<Input> values;
  values.load(patch.of(problem.x), first_held(warp));
  PatchQuantizer<Input>(values, problem.copies, patch, *shared, warp).run();
}

}  // namespace

void run(const BothWaysProblem& problem, Queue queue) {
  const Parameters parameters{problem, PatchBlocks<>(problem.patches)};
  visit_float(problem.x.dtype, [&]<class Input>(Input) {
    launch(DeviceScope(queue), both_ways_kernel<Input>,
           parameters.blocks.shape(sizeof(PatchShared)), parameters);
  });
}

}  // namespace ragtile::gpu
