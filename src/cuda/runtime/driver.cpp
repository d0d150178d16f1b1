#include "cuda/runtime/driver.hpp"

#include "core/error.hpp"

namespace ragtile::gpu {
namespace {

// The CUDA runtime inside this library may be newer than the application's, and need a newer
// driver.
[[noreturn]] void refuse_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) fail(RAGTILE_UNSUPPORTED, "there is no NVIDIA driver, so CUDA cannot be used");
  constexpr int kMajor = CUDART_VERSION / 1000;
  fail(RAGTILE_UNSUPPORTED, "the NVIDIA driver supports CUDA ", version / 1000, ".",
       version % 1000 / 10, ", but this ragtile was built with CUDA ", kMajor, "; install driver ",
       kMajor == 12 ? 525 : 580,
       " or later, or build ragtile with an nvcc that the driver supports (at least 12.8)");
}

}  // namespace

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not fail a later call too
  if (error == cudaErrorInsufficientDriver) refuse_driver();
  fail(error == cudaErrorNoKernelImageForDevice ? RAGTILE_UNSUPPORTED : RAGTILE_RUNTIME_ERROR,
       "CUDA could not ", action, ": ", cudaGetErrorString(error));
}

void check(CUresult error, const char* action) {
  if (error == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().error_string(error, &reason);
  fail(RAGTILE_RUNTIME_ERROR, "CUDA could not ", action, ": ",
       reason != nullptr ? reason : "unknown error");
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "inspect the stream");
  return status != cudaStreamCaptureStatusNone;
}

void* driver_function(const char* name, unsigned api_version) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, api_version, cudaEnableDefault, nullptr),
        "load its driver");
  if (address == nullptr) fail(RAGTILE_UNSUPPORTED, "the CUDA driver lacks ", name);
  return address;
}

const Driver& driver() {
  static const Driver functions{
      look_up<decltype(Driver::error_string)>("cuGetErrorString"),
      look_up<decltype(Driver::current_context)>("cuCtxGetCurrent"),
      look_up<decltype(Driver::set_context)>("cuCtxSetCurrent"),
      look_up<decltype(Driver::context_device)>("cuCtxGetDevice"),
      look_up<decltype(Driver::context_id)>("cuCtxGetId"),
      look_up<decltype(Driver::encode_tensor_map)>("cuTensorMapEncodeTiled"),
  };
  return functions;
}

}  // namespace ragtile::gpu
