#pragma once

#include <ragtile/ragtile.hpp>

#include <cstdlib>
#include <memory>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

// Memory that both the host and the chosen device can address.
class Arena {
 public:
  Arena() {
#ifdef WITH_CUDA
    const ragtile::Device gpu{RAGTILE_DEVICE_CUDA, 0};
    if (ragtile::supports(gpu, RAGTILE_FORMAT_FP8_1X128, RAGTILE_FORMAT_FP8_128X128)) device_ = gpu;
#endif
  }

  [[nodiscard]] bool on_gpu() const { return device_.type == RAGTILE_DEVICE_CUDA; }

  template <class Element, size_t kRank>
  ragtile::Tensor make(ragtile_dtype dtype, const int64_t (&shape)[kRank]) {
    ragtile::Tensor tensor = ragtile::tensor(nullptr, dtype, shape, device_);
    blocks_.push_back(allocate(shape[0] * tensor.strides[0] * sizeof(Element)));
    tensor.data = blocks_.back().get();
    return tensor;
  }

  void wait() const {
#ifdef WITH_CUDA
    if (on_gpu() && cudaDeviceSynchronize() != cudaSuccess) throw std::runtime_error("CUDA failed");
#endif
  }

 private:
  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const {
#ifdef WITH_CUDA
    if (void* memory = nullptr; on_gpu()) {
      if (cudaMallocManaged(&memory, bytes) != cudaSuccess) throw std::bad_alloc();
      return {memory, cudaFree};
    }
#endif
    return {std::malloc(bytes), std::free};
  }

  ragtile::Device device_{};
  std::vector<std::shared_ptr<void>> blocks_;
};
