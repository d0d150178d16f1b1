#include "cuda/gemm/decoding_roles.cuh"

namespace ragtile::gpu {

template void launch_decoding_gemm<formats::Nvfp4>(const DeviceScope&,
                                                   const plan::DecodingGemmProblem&, int);

}  // namespace ragtile::gpu
