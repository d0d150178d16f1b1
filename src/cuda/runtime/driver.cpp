#include "cuda/runtime/driver.hpp"

#include "plan/error.hpp"

namespace ragtile::gpu {
namespace {

template <class Function>
Function look_up(const char* name) {
  constexpr unsigned kApiVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault, nullptr),
        "load its driver");
  if (address == nullptr) plan::fail(RAGTILE_UNSUPPORTED, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function>(address);
}

}  // namespace

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not fail a later call too
  plan::fail(error == cudaErrorNoKernelImageForDevice ? RAGTILE_UNSUPPORTED : RAGTILE_RUNTIME_ERROR,
             "CUDA could not ", action, ": ", cudaGetErrorString(error));
}

void check(CUresult error, const char* action) {
  if (error == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().error_string(error, &reason);
  plan::fail(RAGTILE_RUNTIME_ERROR, "CUDA could not ", action, ": ",
             reason != nullptr ? reason : "unknown error");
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
