#include "cuda/runtime/context.hpp"

#include <map>

namespace ragtile::gpu {
namespace {

Context& current_context(int device) {
  static std::mutex mutex;
  static std::map<unsigned long long, Context> contexts;
  unsigned long long id = 0;
  check(driver().context_id(nullptr, &id), "identify the context");
  const std::scoped_lock lock(mutex);
  return contexts.try_emplace(id, device).first->second;
}

}  // namespace

Context::Context(int device) : properties(properties_of(device)) {}

bool Context::prepare(const void* kernel, int shared_bytes) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = prepared_.find(kernel); known != prepared_.end()) return known->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  if (shared_bytes > 0) {
    // Code that is not Hopper's gets the same limit everywhere, so that any GPU can test it.
    const size_t limit =
        attributes.ptxVersion == 90 ? properties.sharedMemPerBlockOptin : kPortableSharedBytes;
    // A later launch may ask for more, and an SM is shared only by kernels that split its L1 alike.
    const auto most = static_cast<int>(limit - attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
          "reserve shared memory");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "reserve shared memory");
  }
  return prepared_[kernel] = attributes.ptxVersion >= 90;
}

DeviceScope::Switch::Switch(int device) {
  CUcontext current = nullptr;
  CUdevice current_device = -1;
  // These fail on a thread that has not used CUDA yet.
  const bool bound = driver().current_context(&current) == CUDA_SUCCESS &&
                     driver().context_device(&current_device) == CUDA_SUCCESS;
  if (bound && current_device == device) return;
  check(cudaSetDevice(device), "select the device");
  // Device 0 is where an unbound thread's next CUDA call would go anyway.
  if (bound || device != 0) displaced_ = current;
}

DeviceScope::Switch::~Switch() {
  if (displaced_) driver().set_context(*displaced_);
}

DeviceScope::DeviceScope(Queue queue)
    : switch_(queue.device),
      context_(current_context(queue.device)),
      stream_(static_cast<cudaStream_t>(queue.stream)),
      device_(queue.device) {}

GemmKernels DeviceScope::gemm_kernels() const {
  return gpu::gemm_kernels(context_.properties, device_);
}

int DeviceScope::sms(int max_sms) const {
  const int all = context_.properties.multiProcessorCount;
  return max_sms > 0 ? min(max_sms, all) : all;
}

}  // namespace ragtile::gpu
