#include <climits>
#include <vector>

#include "cuda/gemm/parameters.hpp"
#include "cuda/runtime/context.hpp"
#include "plan/dispatch.hpp"
#include "plan/kernel_choice.hpp"

namespace ragtile::gpu {
namespace {

using plan::Kernel;

int usable_sms(const DeviceScope& scope, int max_sms) {
  scope.require_hopper();
  return lesser(max_sms > 0 ? max_sms : INT_MAX, scope.context().properties.multiProcessorCount);
}

template <class Product>
void launch_wide_or_paired(Kernel kernel, const DeviceScope& scope,
                           const plan::GemmProblem& problem, int sms) {
  if (kernel == Kernel::kPaired) return launch_gemm<plan::Paired, Product>(scope, problem, sms);
  launch_gemm<plan::Wide, Product>(scope, problem, sms);
}

}  // namespace

void run(const plan::GemmProblem& problem, Queue queue) {
  using Product = plan::RaggedRows;
  const DeviceScope scope(queue);
  const int sms = usable_sms(scope, problem.max_sms);
  const Kernel kernel = plan::choose_kernel(problem.groups, problem.out.columns, sms);
  if (kernel == Kernel::kNarrow) return launch_gemm<plan::Narrow, Product>(scope, problem, sms);
  launch_wide_or_paired<Product>(kernel, scope, problem, sms);
}

void run(const plan::WeightGradientProblem& problem, Queue queue) {
  using Product = plan::RaggedDepth;
  const DeviceScope scope(queue);
  const int sms = usable_sms(scope, problem.max_sms);
  const Kernel kernel =
      plan::wide_or_paired(Product::output_rows(problem), problem.out.columns, sms);
  launch_wide_or_paired<Product>(kernel, scope, problem, sms);
}

void run(const plan::GatedGemmProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const int sms = usable_sms(scope, problem.max_sms);
  if (plan::wide_or_paired(problem.groups, problem.b.rows, sms) == Kernel::kPaired) {
    return launch_gated_gemm<plan::Paired>(scope, problem, sms);
  }
  launch_gated_gemm<plan::Wide>(scope, problem, sms);
}

void run(const plan::DecodingGemmProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const int sms = usable_sms(scope, problem.max_sms);
  plan::visit_microscaled(problem.quantized.format, [&]<class Format>(Format) {
    launch_decoding_gemm<Format>(scope, problem, sms);
  });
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
