#include "cuda/gemm/sm90/mixed_input/roles.cuh"

namespace ragtile::gpu::sm90 {

template void launch_gated_mixed_input_gemm<formats::BFloat16, formats::Mxfp8>(const DeviceScope&,
                                                                               const GatedGemm&,
                                                                               int);

}  // namespace ragtile::gpu::sm90
