// A thread block compares one matrix's sample, and copies or poisons that matrix's numbers.
#include "cuda/ptx/threads.cuh"
#include "cuda/runtime/launch.hpp"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    staleness_kernel(const __grid_constant__ StalenessCheck problem) {
  const auto& [now, then, numbers, out] = problem;
  const uint32_t matrix = blockIdx.x;
  ptx::griddepcontrol_wait();
  bool differs = false;
  visit_float(now.dtype, [&]<class Number>(Number) {
    for (int i = static_cast<int>(threadIdx.x); i < now.rows * now.columns; i += kThreads) {
      const auto bits = [&](const View& view) {
        return bits_of(view.at<Number>(matrix, i / now.columns, i % now.columns)->value());
      };
      differs |= bits(now) != bits(then);
    }
  });
  const uint32_t poison = __syncthreads_or(differs) ? UINT32_MAX : 0;
  for (int i = static_cast<int>(threadIdx.x); i < out.columns; i += kThreads) {
    *out.at<uint32_t>(0, matrix, i) = *numbers.at<uint32_t>(0, matrix, i) | poison;
  }
}

}  // namespace

void run(const StalenessCheck& problem, Queue queue) {
  launch(DeviceScope(queue), staleness_kernel, {dim3(problem.out.rows), kThreads}, problem);
}

}  // namespace ragtile::gpu
