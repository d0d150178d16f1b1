#include "cuda/gemm/sm90/mixed_input/roles.cuh"

namespace ragtile::gpu::sm90 {

template void launch_gated_mixed_input_gemm<formats::Fp8_1x128, formats::Mxfp4>(const DeviceScope&,
                                                                                const GatedGemm&,
                                                                                int);

}  // namespace ragtile::gpu::sm90
