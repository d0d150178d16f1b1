// Error checks, and the driver's functions. They are looked up at run time, so the library loads
// on a machine with no driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

namespace ragtile::gpu {

void check(cudaError_t error, const char* action);
void check(CUresult error, const char* action);

bool is_capturing(cudaStream_t stream);

void* driver_function(const char* name, unsigned api_version);

template <class Function>
Function look_up(const char* name, unsigned api_version = 12000) {
  return reinterpret_cast<Function>(driver_function(name, api_version));
}

struct Driver {
  PFN_cuGetErrorString_v6000 error_string;
  PFN_cuCtxGetCurrent_v4000 current_context;
  PFN_cuCtxSetCurrent_v4000 set_context;
  PFN_cuCtxGetDevice_v2000 context_device;
  PFN_cuCtxGetId_v12000 context_id;
  PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
};

const Driver& driver();

}  // namespace ragtile::gpu
