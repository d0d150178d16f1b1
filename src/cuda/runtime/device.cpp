#include "cuda/runtime/device.hpp"

#include <algorithm>
#include <initializer_list>

#include "cuda/backend.hpp"
#include "cuda/runtime/driver.hpp"

namespace ragtile::gpu {
namespace {

// Machine code runs on later GPUs of its own generation, and PTX on all later GPUs.
bool has_quantizer_code(const cudaDeviceProp& gpu) {
  const int capability = gpu.major * 10 + gpu.minor;
  const auto runs_as_machine_code = [&](int built) {
    return built / 10 == gpu.major && built <= capability;
  };
  const auto runs_as_ptx = [&](int built) { return built <= capability; };
  using Architectures = std::initializer_list<int>;
  return std::ranges::any_of(Architectures{RAGTILE_REAL_ARCHITECTURES}, runs_as_machine_code) ||
         std::ranges::any_of(Architectures{RAGTILE_VIRTUAL_ARCHITECTURES}, runs_as_ptx);
}

void require_family(BlockFp8Family, int device) { require_hopper(properties_of(device), device); }
void require_family(RowScaledFp8Family, int device) {
  require_hopper(properties_of(device), device);
}
void require_family(Bf16RowsFamily, int device) { require_hopper(properties_of(device), device); }

}  // namespace

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  return properties;
}

void require_hopper(const cudaDeviceProp& gpu, int device) {
  if (gpu.major == 9) return;
  fail(RAGTILE_UNSUPPORTED, "the GEMM needs a Hopper GPU (sm_90), but cuda:", device, " is ",
       gpu.name, " (sm_", gpu.major, gpu.minor, ")");
}

void require_quantizers(int device) {
  const cudaDeviceProp gpu = properties_of(device);
  if (has_quantizer_code(gpu)) return;
  fail(RAGTILE_UNSUPPORTED, "this ragtile has no code for cuda:", device, ", which is ", gpu.name,
       " (sm_", gpu.major, gpu.minor, "); it was built with RAGTILE_CUDA_ARCHITECTURES for ",
       RAGTILE_CUDA_ARCHITECTURES);
}

void require_gemm(int device, FormatPair formats) {
  visit_operand_formats(formats, [&]<class Operands>(Operands) {
    require_family(typename Operands::Family{}, device);
  });
}

}  // namespace ragtile::gpu
