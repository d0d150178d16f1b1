#include "cuda/gemm/sm90/block_fp8/roles.cuh"

namespace ragtile::gpu::sm90 {

template void launch_fp8_gemm<Narrow, MGrouped>(const DeviceScope&, const MGroupedGemm&, int);

}  // namespace ragtile::gpu::sm90
