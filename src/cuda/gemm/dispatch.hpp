// The two sets of GEMM kernels. Each serves every problem, so all GPUs run the same plans.
#pragma once

#include "ops/moe/plan.hpp"

namespace ragtile::gpu {

class DeviceScope;

// Launches a set's kernel for a row of the table of formats.
template <template <class, class> class Kernels, class Problem>
void launch_for_pair(FormatPair pair, const DeviceScope& scope, const Problem& problem, int sms) {
  visit_pair(pair, [&]<class Rows, class Format>(Rows, Format) {
    // The kernels of fp8_1x128 serve both shapes of FP8 blocks.
    using Served = std::conditional_t<(Format::kBlockRows > 1), formats::Fp8_1x128, Format>;
    Kernels<Rows, Served>::launch(scope, problem, sms);
  });
}

namespace sm90 {
void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms);
}  // namespace sm90

namespace sm80 {
void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms);
}  // namespace sm80

}  // namespace ragtile::gpu
