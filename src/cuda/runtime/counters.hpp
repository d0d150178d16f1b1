#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace ragtile::gpu {

// Words of device memory from which kernels fetch work indices. A kernel finds its counter zero and
// leaves it zero, so no launch has to clear it. Launches that may overlap must not share one. So
// each stream has its own, and so has each captured launch, since a graph may run on any stream.
// A graph gives its counters back when it is destroyed.
class Counters {
 public:
  uint32_t* for_launch(cudaStream_t stream);

 private:
  // A graph may outlive this object as the process ends.
  struct Pool {
    uint32_t* take();
    void give_back(uint32_t* counter);

    std::mutex mutex;
    std::vector<uint32_t*> unused;
  };

  uint32_t* lend_to(cudaGraph_t graph);

  std::mutex mutex_;
  std::unordered_map<unsigned long long, uint32_t*> by_stream_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
};

}  // namespace ragtile::gpu
