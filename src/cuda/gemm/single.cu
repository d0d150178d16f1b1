#include "cuda/gemm/kernel.cuh"

template void ragtile::gpu::launch_gemm<1>(const DeviceScope&, const GemmParameters&, int);
