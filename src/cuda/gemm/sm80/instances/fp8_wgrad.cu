#include "cuda/gemm/sm80/grouped_kernel.cuh"

namespace ragtile::gpu::sm80 {

void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms) {
  const QuantizedView x{RAGTILE_FORMAT_FP8_128X128, problem.b.columns, problem.b, problem.b_scales};
  using Pair = FamilyFor<Short, formats::Fp8_1x128, formats::Fp8_1x128>;
  launch_grouped<Pair, KGrouped>(scope, {{problem.a, problem.a_scales, x}, problem}, sms);
}

}  // namespace ragtile::gpu::sm80
