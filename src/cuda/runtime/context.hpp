#pragma once

#include <mutex>
#include <unordered_set>

#include "cuda/backend.hpp"
#include "cuda/runtime/counters.hpp"
#include "cuda/runtime/driver.hpp"

namespace ragtile::gpu {

// All that the library remembers. There is one for each CUDA context, so that several GPUs, and a
// GPU that was reset, share nothing.
class Context {
 public:
  explicit Context(int device);

  // Lets `kernel` use more than the default 48 KB of shared memory.
  void allow_shared_memory(const void* kernel, int bytes);

  const cudaDeviceProp properties;
  Counters counters;

 private:
  std::mutex mutex_;
  std::unordered_set<const void*> allowed_kernels_;
};

// Makes a device current on this thread for one call.
class DeviceScope {
 public:
  explicit DeviceScope(Queue queue);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  [[nodiscard]] Context& context() const;
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(queue_.stream); }

 private:
  Queue queue_;
  CUcontext displaced_ = nullptr;
};

}  // namespace ragtile::gpu
