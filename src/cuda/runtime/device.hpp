// What a GPU is, and which kernels it can run. Nothing here creates a CUDA context.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/backend.hpp"

namespace ragtile::gpu {

cudaDeviceProp properties_of(int device);

// The one rule for which kernels multiply on a GPU. It fails if the build has no code for it.
GemmKernels gemm_kernels(const cudaDeviceProp& gpu, int device);

}  // namespace ragtile::gpu
