#include "cuda/runtime/context.hpp"

#include <map>

namespace ragtile::gpu {
namespace {

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  return properties;
}

}  // namespace

Context::Context(int device) : properties(properties_of(device)) {}

void Context::allow_shared_memory(const void* kernel, int bytes) {
  const std::lock_guard lock(mutex_);
  if (allowed_kernels_.contains(kernel)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
  allowed_kernels_.insert(kernel);
}

DeviceScope::DeviceScope(Queue queue) : queue_(queue) {
  CUcontext current = nullptr;
  CUdevice device = -1;
  // These fail on a thread that has not used CUDA yet, and then there is nothing to put back.
  const bool bound = driver().current_context(&current) == CUDA_SUCCESS &&
                     driver().context_device(&device) == CUDA_SUCCESS;
  if (bound && device == queue.device) return;
  check(cudaSetDevice(queue.device), "select the device");
  if (bound) displaced_ = current;
}

DeviceScope::~DeviceScope() {
  if (displaced_ != nullptr) driver().set_context(displaced_);
}

Context& DeviceScope::context() const {
  static std::mutex mutex;
  static std::map<unsigned long long, Context> contexts;
  unsigned long long id = 0;
  check(driver().context_id(nullptr, &id), "identify the context");
  const std::lock_guard lock(mutex);
  return contexts.try_emplace(id, queue_.device).first->second;
}

}  // namespace ragtile::gpu
