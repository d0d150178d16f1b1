#include <climits>
#include <vector>

#include "cuda/gemm/parameters.hpp"
#include "cuda/runtime/context.hpp"
#include "plan/error.hpp"
#include "plan/kernel_choice.hpp"

namespace ragtile::gpu {

void run(const plan::GemmProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const cudaDeviceProp& device = scope.context().properties;
  if (device.major != 9) {
    plan::fail(RAGTILE_UNSUPPORTED,
               "the FP8 GEMM needs a Hopper GPU (sm_90), but cuda:", queue.device, " is ",
               device.name, " (sm_", device.major, device.minor, ")");
  }
  const int sms =
      lesser(problem.max_sms > 0 ? problem.max_sms : INT_MAX, device.multiProcessorCount);
  switch (plan::choose_kernel(problem, sms)) {
    case plan::Kernel::kNarrow: return launch_gemm<plan::Narrow>(scope, problem, sms);
    case plan::Kernel::kWide: return launch_gemm<plan::Wide>(scope, problem, sms);
    case plan::Kernel::kPaired: return launch_gemm<plan::Paired>(scope, problem, sms);
  }
}

void check_groups(const plan::Groups& groups, Queue queue) {
  if (groups.kind == plan::Groups::Kind::kWhole || groups.count == 0) return;
  const DeviceScope scope(queue);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(scope.stream(), &capture), "inspect the stream");
  plan::require(capture == cudaStreamCaptureStatusNone,
                "validate is set, but it waits for the stream, which a CUDA graph cannot capture");

  std::vector<int32_t> numbers((groups.count - 1) * groups.stride + 1);
  check(cudaMemcpyAsync(numbers.data(), groups.numbers, numbers.size() * sizeof(int32_t),
                        cudaMemcpyDeviceToHost, scope.stream()),
        "copy the groups to the host");
  check(cudaStreamSynchronize(scope.stream()), "copy the groups to the host");
  plan::Groups on_host = groups;
  on_host.numbers = numbers.data();
  plan::check_groups(on_host);
}

}  // namespace ragtile::gpu
