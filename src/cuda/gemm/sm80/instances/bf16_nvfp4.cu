#include "cuda/gemm/sm80/grouped_kernel.cuh"
#include "cuda/gemm/sm80/streaming_kernel.cuh"

namespace ragtile::gpu::sm80 {

template struct Kernels<formats::BFloat16, formats::Nvfp4>;

}  // namespace ragtile::gpu::sm80
