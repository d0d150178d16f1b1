#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <mutex>
#include <span>
#include <unordered_map>

namespace ragtile::gpu {

// Words of device memory from which kernels fetch work indices. A kernel finds its counter zero and
// leaves it zero, so no launch has to clear it. Launches that may overlap must not share one. So
// each stream has its own, and so has each captured launch, since a graph may run on any stream.
class Counters {
 public:
  uint32_t* for_launch(cudaStream_t stream);

 private:
  uint32_t* take();

  std::mutex mutex_;
  std::unordered_map<unsigned long long, uint32_t*> by_stream_;
  std::span<uint32_t> unused_;
};

}  // namespace ragtile::gpu
