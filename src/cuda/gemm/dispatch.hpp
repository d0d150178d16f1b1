// The two sets of GEMM kernels. Each serves every problem, so all GPUs run the same plans.
#pragma once

#include "ops/moe/plan.hpp"

namespace ragtile {
struct Normalize;
}

namespace ragtile::gpu {

class DeviceScope;

// Launches a set's kernel for a row of the table of formats.
template <template <class, class> class Kernels, class Problem, class... More>
void launch_for_pair(FormatPair pair, const DeviceScope& scope, const Problem& problem, int sms,
                     More... more) {
  visit_pair(pair, [&]<class Rows, class Format>(Rows, Format) {
    // The kernels of fp8_1x128 serve both shapes of FP8 blocks.
    using Served = std::conditional_t<(Format::kBlockRows > 1), formats::Fp8_1x128, Format>;
    Kernels<Rows, Served>::launch(scope, problem, sms, more...);
  });
}

namespace sm90 {
// Whether the grouped kernel multiplies these weights as they lie in shared memory.
inline bool is_undecoded(const QuantizedView& weights) {
  return is_block_fp8(weights) || weights.format == formats::BFloat16::kId;
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
// One launch may take a shared expert's product too, if its formats are the same.
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms,
         const StreamingGemm* shared = nullptr);

// Runs a dense product of few rows and columns, or returns false. If `normalize.x` is present, the
// kernel makes its rows from that, and writes only the norm's sum.
bool try_split_kernel(const DeviceScope& scope, const MGroupedGemm& gemm,
                      const Normalize& normalize);
// Runs a dense product in block FP8 or BF16 whose tiles can all run at once, or returns false.
bool try_single_wave_kernel(const DeviceScope& scope, const MGroupedGemm& gemm, int sms);
}  // namespace sm90

namespace sm80 {
void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
void run(const DeviceScope& scope, const GatheringGemm& problem, int sms);
void run(const DeviceScope& scope, const GatedGemm& problem, int sms);
void run(const DeviceScope& scope, const StreamingGemm& problem, int sms);
}  // namespace sm80

}  // namespace ragtile::gpu
