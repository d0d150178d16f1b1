#include "cuda/gemm/sm80/grouped_kernel.cuh"
#include "cuda/gemm/sm80/streaming_kernel.cuh"

namespace ragtile::gpu::sm80 {

template struct Kernels<formats::Fp8_1x128, formats::Mxfp4>;

}  // namespace ragtile::gpu::sm80
