#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

namespace ragtile::gpu {

// Words of device memory from which kernels draw tickets. A kernel finds its counter zero and
// leaves it zero, so no launch has to clear it. Launches that may overlap must not share one: each
// stream has its own, and so has each stream of each captured graph, which may be replayed
// on any stream.
class Counters {
 public:
  uint32_t* for_stream(cudaStream_t stream);

 private:
  using Id = unsigned long long;

  struct StreamCounters {
    uint32_t* eager = nullptr;
    uint32_t* captured = nullptr;
    std::optional<Id> capture;  // the one that `captured` belongs to
  };

  uint32_t* take();

  std::mutex mutex_;
  std::unordered_map<Id, StreamCounters> streams_;
  std::span<uint32_t> unused_;
};

}  // namespace ragtile::gpu
