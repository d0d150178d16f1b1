#include "cuda/gemm/fp8_roles.cuh"

namespace ragtile::gpu {

template void launch_gemm<plan::Paired, plan::RaggedDepth>(const DeviceScope&,
                                                           const plan::GemmProblem&, int);

}  // namespace ragtile::gpu
