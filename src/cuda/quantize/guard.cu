// A thread block compares one matrix's sample, and copies or spoils that matrix's numbers.
#include "cuda/ptx/threads.cuh"
#include "cuda/runtime/launch.hpp"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    guard_kernel(const __grid_constant__ plan::Guard guard) {
  const auto& [now, then, numbers, out] = guard;
  const uint32_t matrix = blockIdx.x;
  ptx::wait_for_previous_kernel();
  bool differs = false;
  plan::visit_float(now.dtype, [&]<class Number>(Number) {
    for (int i = static_cast<int>(threadIdx.x); i < now.rows * now.columns; i += kThreads) {
      const auto bits = [&](const plan::View& view) {
        return bits_of(view.at<Number>(matrix, i / now.columns, i % now.columns)->value());
      };
      differs |= bits(now) != bits(then);
    }
  });
  const uint32_t spoiler = __syncthreads_or(differs) ? UINT32_MAX : 0;
  for (int i = static_cast<int>(threadIdx.x); i < out.columns; i += kThreads) {
    *out.at<uint32_t>(0, matrix, i) = *numbers.at<uint32_t>(0, matrix, i) | spoiler;
  }
}

}  // namespace

void run(const plan::Guard& guard, Queue queue) {
  launch(DeviceScope(queue), guard_kernel, {dim3(guard.out.rows), kThreads}, guard);
}

}  // namespace ragtile::gpu
