// From a problem to its portable kernel. Each row of ops/gemm_families.hpp needs an instance in
// instances/, or the library does not build.
#include "cuda/gemm/sm80/launch.hpp"
#include "schedule/sm80.hpp"

namespace ragtile::gpu::sm80 {
namespace {

template <class Problem>
void launch_by_formats(FormatPair pair, const DeviceScope& scope, const Problem& problem, int sms) {
  visit_operand_formats(pair, [&]<class Row>(Row) {
    // One kernel serves both shapes of FP8 blocks.
    using Format = std::conditional_t<std::is_same_v<typename Row::B, formats::Fp8_128x128>,
                                      formats::Fp8_1x128, typename Row::B>;
    Kernels<typename Row::A, Format>::launch(scope, problem, sms);
  });
}

void run_grouped(const DeviceScope& scope, const GroupedGemm& problem, int sms) {
  launch_by_formats(problem.gemm.formats(), scope, problem, sms);
}

}  // namespace

void run(const DeviceScope& scope, const StreamingGemm& problem, int sms) {
  launch_by_formats(problem.formats(), scope, problem, sms);
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (problem.groups.kind == Groups::Kind::kWhole && !problem.b.empty()) {
    const StreamingGemm dense = StreamingGemm::dense(problem);
    if (streaming_pays(dense, sms)) return run(scope, dense, sms);
  }
  run_grouped(scope, {problem}, sms);
}

void run(const DeviceScope& scope, const GatheringGemm& problem, int sms) {
  run_grouped(scope, {problem.gemm, problem.row_tokens}, sms);
}

void run(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  run_grouped(scope, {problem.gemm, problem.row_tokens, problem.interleaving, problem.output}, sms);
}

}  // namespace ragtile::gpu::sm80
