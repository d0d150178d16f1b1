#include "cuda/gemm/sm90/block_fp8/gated_epilogue.cuh"
#include "cuda/gemm/sm90/block_fp8/roles.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry>
void launch_gated_gemm(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  const GatedParameters parameters{describe_loads<Geometry, Gated>(scope, problem), problem.output};
  launch_roles<Fp8Roles<Geometry, Gated, GatedEpilogue<Geometry>>>(scope, parameters, sms);
}

template void launch_gated_gemm<Wide>(const DeviceScope&, const GatedGemm&, int);
template void launch_gated_gemm<Paired>(const DeviceScope&, const GatedGemm&, int);

}  // namespace ragtile::gpu::sm90
