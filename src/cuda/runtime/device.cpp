#include "cuda/runtime/device.hpp"

#include <algorithm>
#include <initializer_list>

#include "cuda/runtime/driver.hpp"

namespace ragtile::gpu {
namespace {

// Machine code runs on later GPUs of its own generation, and PTX on all later GPUs, unless either
// was built for an exact architecture, such as 100a.
bool has_code_for(const cudaDeviceProp& gpu) {
  const int capability = gpu.major * 10 + gpu.minor;
  const auto runs_as_machine_code = [&](int built) {
    return built / 10 == gpu.major && built <= capability;
  };
  const auto runs_as_ptx = [&](int built) { return built <= capability; };
  using Architectures = std::initializer_list<int>;
  return std::ranges::count(Architectures{RAGTILE_EXACT_ARCHITECTURES}, capability) > 0 ||
         std::ranges::any_of(Architectures{RAGTILE_REAL_ARCHITECTURES}, runs_as_machine_code) ||
         std::ranges::any_of(Architectures{RAGTILE_VIRTUAL_ARCHITECTURES}, runs_as_ptx);
}

}  // namespace

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  return properties;
}

GemmKernels gemm_kernels(const cudaDeviceProp& gpu, int device) {
  if (RAGTILE_HOPPER_ARCHITECTURES > 0 && gpu.major == 9) return GemmKernels::kHopper;
  if (has_code_for(gpu)) return GemmKernels::kPortable;
  fail(RAGTILE_UNSUPPORTED, "this ragtile has no code for cuda:", device, ", which is ", gpu.name,
       " (sm_", gpu.major, gpu.minor, "); it was built with RAGTILE_CUDA_ARCHITECTURES for ",
       RAGTILE_CUDA_ARCHITECTURES, gpu.major < 8 ? ", and needs at least sm_80" : "");
}

GemmKernels gemm_kernels(int device) { return gemm_kernels(properties_of(device), device); }

}  // namespace ragtile::gpu
