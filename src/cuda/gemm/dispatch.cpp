#include "cuda/gemm/dispatch.hpp"

#include <vector>

#include "cuda/runtime/context.hpp"
#include "ops/dense/plan.hpp"

namespace ragtile::gpu {
namespace {

// A set of kernels that was not built is not linked either.
template <class Problem>
void dispatch(const Problem& problem, int max_sms, Queue queue) {
  const DeviceScope scope(queue);
  const GemmKernels kernels = scope.gemm_kernels();
  if constexpr (RAGTILE_HOPPER_ARCHITECTURES > 0) {
    if (kernels == GemmKernels::kHopper) sm90::run(scope, problem, scope.sms(max_sms));
  }
  if constexpr (RAGTILE_PORTABLE_ARCHITECTURES > 0) {
    if (kernels == GemmKernels::kPortable) sm80::run(scope, problem, scope.sms(max_sms));
  }
}

}  // namespace

void run(const MGroupedGemm& problem, Queue queue) { dispatch(problem, problem.max_sms, queue); }
void run(const KGroupedGemm& problem, Queue queue) { dispatch(problem, problem.max_sms, queue); }
void run(const StreamingGemm& problem, Queue queue) { dispatch(problem, problem.max_sms, queue); }
void run(const GatedGemm& problem, Queue queue) { dispatch(problem, problem.gemm.max_sms, queue); }
void run(const GatheringGemm& problem, Queue queue) {
  dispatch(problem, problem.gemm.max_sms, queue);
}

void run(const QuantizingGemm& problem, Queue queue) {
  StreamingGemm gemm = problem.gemm;
  if (problem.quantizes() && DeviceScope(queue).gemm_kernels() == GemmKernels::kPortable) {
    problem.room.is_per_token() ? run(QuantizingConvert{gemm.a, problem.room}, queue)
                                : run(QuantizeProblem::for_gemm(gemm.a, problem.room), queue);
    gemm.a = problem.room.data;
    gemm.a_scales = problem.room.scales;
  }
  run(gemm, queue);
}

void run(const SharedStreaming& problem, Queue queue) {
  if constexpr (RAGTILE_HOPPER_ARCHITECTURES > 0) {
    const DeviceScope scope(queue);
    if (scope.gemm_kernels() == GemmKernels::kHopper && problem.can_share_a_kernel())
      return sm90::run(scope, problem.routed.gemm, scope.sms(0), &problem.shared.gemm);
  }
  run(problem.routed, queue);
  run(problem.shared, queue);
}

void run(const Linear& problem, Queue queue) {
  if constexpr (RAGTILE_HOPPER_ARCHITECTURES > 0) {
    const DeviceScope scope(queue);
    if (scope.gemm_kernels() == GemmKernels::kHopper) {
      if (sm90::try_split_kernel(scope, problem.gemm, problem.normalize)) return;
    }
  }
  run(problem.normalize, queue);
  if (problem.gemm.has_work()) run(problem.gemm, queue);
}

void check_groups(const Groups& groups, Queue queue) {
  if (groups.kind == Groups::Kind::kWhole || groups.count == 0) return;
  const DeviceScope scope(queue);
  require(!is_capturing(scope.stream()),
          "validate is set, but it waits for the stream, which a CUDA graph cannot capture");

  std::vector<int32_t> numbers((groups.count - 1) * groups.stride + 1);
  check(cudaMemcpyAsync(numbers.data(), groups.numbers, numbers.size() * sizeof(int32_t),
                        cudaMemcpyDeviceToHost, scope.stream()),
        "copy the groups to the host");
  check(cudaStreamSynchronize(scope.stream()), "copy the groups to the host");
  Groups on_host = groups;
  on_host.numbers = numbers.data();
  ragtile::check_groups(on_host);
}

}  // namespace ragtile::gpu
