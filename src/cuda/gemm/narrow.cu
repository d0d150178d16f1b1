#include "cuda/gemm/kernel.cuh"

namespace ragtile::gpu {

template void launch_gemm<plan::Narrow, plan::RaggedRows>(const DeviceScope&,
                                                          const plan::GemmProblem&, int);

}  // namespace ragtile::gpu
