// What a GPU is, and which kernels it can run. Nothing here creates a CUDA context.
#pragma once

#include <cuda_runtime_api.h>

namespace ragtile::gpu {

cudaDeviceProp properties_of(int device);

void require_hopper(const cudaDeviceProp& gpu, int device);

}  // namespace ragtile::gpu
