#include "cuda/gemm/sm90/mixed_input/roles.cuh"

namespace ragtile::gpu::sm90 {

template void launch_mixed_input_gemm<formats::BFloat16, formats::Nvfp4>(const DeviceScope&,
                                                                         const MGroupedGemm&, int);

}  // namespace ragtile::gpu::sm90
