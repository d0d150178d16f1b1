#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "cuda/runtime/counters.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/driver.hpp"

namespace ragtile::gpu {

// The most shared memory that a block can have on every GPU from sm_80 on.
constexpr size_t kPortableSharedBytes = size_t{99} * 1024;

// All that the library remembers. There is one for each CUDA context, so that several GPUs, and a
// GPU that was reset, share nothing.
class Context {
 public:
  explicit Context(int device);

  // Grants `kernel` its shared memory, and says whether it was compiled to wait for the kernel
  // before it. Code for an older GPU does not, even when it runs on a newer one.
  bool prepare(const void* kernel, int shared_bytes);

  const cudaDeviceProp properties;
  Counters counters;

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, bool> prepared_;
};

// Makes a device current on this thread for one call.
class DeviceScope {
 public:
  explicit DeviceScope(Queue queue);

  [[nodiscard]] Context& context() const { return context_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] GemmKernels gemm_kernels() const;
  // How many SMs a kernel may use. 0 sets no limit.
  [[nodiscard]] int sms(int max_sms) const;

 private:
  class Switch {
   public:
    explicit Switch(int device);
    ~Switch();
    Switch(const Switch&) = delete;
    Switch& operator=(const Switch&) = delete;

   private:
    std::optional<CUcontext> displaced_;  // null for a thread that had none
  };

  Switch switch_;
  Context& context_;
  cudaStream_t stream_;
  int device_;
};

}  // namespace ragtile::gpu
