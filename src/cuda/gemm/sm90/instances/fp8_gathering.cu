#include "cuda/gemm/sm90/block_fp8/roles.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry>
void launch_gathering_gemm(const DeviceScope& scope, const GatheringGemm& problem, int sms) {
  GemmParameters parameters =
      describe_loads_and_stores(scope, problem.gemm, Geometry::kSubtileColumns);
  parameters.row_tokens = problem.row_tokens;
  using Epilogue = PlainEpilogue<formats::BFloat16, Geometry, Gathering>;
  launch_roles<Fp8Roles<Geometry, Gathering, Epilogue>>(scope, parameters, sms);
}

template void launch_gathering_gemm<Wide>(const DeviceScope&, const GatheringGemm&, int);
template void launch_gathering_gemm<Paired>(const DeviceScope&, const GatheringGemm&, int);

}  // namespace ragtile::gpu::sm90
