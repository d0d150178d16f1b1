#include "cuda/gemm/kernel.cuh"

template void ragtile::gpu::launch_gemm<2>(const DeviceScope&, const GemmParameters&, int);
