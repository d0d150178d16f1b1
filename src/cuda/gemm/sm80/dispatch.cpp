// From a problem to its portable kernel.
#include "cuda/gemm/sm80/launch.hpp"
#include "schedule/sm80.hpp"

namespace ragtile::gpu::sm80 {
namespace {

void run_grouped(const DeviceScope& scope, const GroupedGemm& problem, int sms) {
  launch_for_pair<Kernels>(problem.gemm.formats(), scope, problem, sms);
}

}  // namespace

void run(const DeviceScope& scope, const StreamingGemm& problem, int sms) {
  launch_for_pair<Kernels>(problem.formats(), scope, problem, sms);
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (problem.groups.kind == Groups::Kind::kWhole && !problem.b.empty()) {
    const StreamingGemm dense = StreamingGemm::dense(problem);
    if (streaming_pays(dense, sms)) return run(scope, dense, sms);
  }
  run_grouped(scope, {problem}, sms);
}

void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms) {
  WgradKernel<Short>::launch(scope, problem, sms);
}

void run(const DeviceScope& scope, const GatheringGemm& problem, int sms) {
  run_grouped(scope, {problem.gemm, problem.row_tokens}, sms);
}

void run(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  run_grouped(scope, {problem.gemm, problem.row_tokens, problem.interleaving, problem.output}, sms);
}

}  // namespace ragtile::gpu::sm80
