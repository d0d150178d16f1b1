#include "cuda/gemm/fp8_roles.cuh"
#include "cuda/gemm/gated_epilogue.cuh"

namespace ragtile::gpu {

template <class Tiling>
void launch_gated_gemm(const DeviceScope& scope, const plan::GatedGemmProblem& problem, int sms) {
  const GatedParameters parameters{
      describe_loads(scope, problem, Tiling::kPanelColumns, Tiling::kWeightRowBytes),
      problem.output};
  launch_roles<Fp8Roles<Tiling, plan::Gated, GatedEpilogue<Tiling>>>(scope, parameters, sms);
}

template void launch_gated_gemm<plan::Wide>(const DeviceScope&, const plan::GatedGemmProblem&, int);
template void launch_gated_gemm<plan::Paired>(const DeviceScope&, const plan::GatedGemmProblem&,
                                              int);

}  // namespace ragtile::gpu
