#pragma once

#include <gtest/gtest.h>
#include <ragtile/ragtile.hpp>

#include <cstring>
#include <memory>
#include <vector>

#include "core/view.hpp"

#ifdef RAGTILE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace ragtile {

// A tensor in memory of exactly its size, so that a sanitizer sees any access outside it. It starts
// as 0xFF bytes, which are NaN in every float type, so that an unwritten byte shows.
class Buffer {
 public:
  template <size_t kRank>
  Buffer(Device device, ragtile_dtype dtype, const int64_t (&shape)[kRank])
      : view(tensor(nullptr, dtype, shape, device)),
        bytes_(shape[0] * view.strides[0] * size_of(dtype)) {
    if (device.type == RAGTILE_DEVICE_CPU) {
      memory_.reset(std::malloc(bytes_), std::free);
    } else {
#ifdef RAGTILE_HAS_CUDA
      EXPECT_EQ(cudaMalloc(&view.data, bytes_), cudaSuccess);
      memory_.reset(view.data, cudaFree);
#endif
    }
    view.data = memory_.get();
    write(std::vector<uint8_t>(bytes_, 0xFF));
  }

  template <class Element>
  void write(const std::vector<Element>& elements) {
    ASSERT_EQ(elements.size() * sizeof(Element), bytes_);
    copy(view.data, elements.data());
  }

  template <class Element = uint8_t>
  [[nodiscard]] std::vector<Element> read() const {
    std::vector<Element> elements(bytes_ / sizeof(Element));
    copy(elements.data(), view.data);
    return elements;
  }

  [[nodiscard]] size_t size() const { return bytes_ / size_of(view.dtype); }

  Tensor view;

 private:
  void copy(void* to, const void* from) const {
    if (view.device.type == RAGTILE_DEVICE_CPU) {
      std::memcpy(to, from, bytes_);
    } else {
#ifdef RAGTILE_HAS_CUDA
      EXPECT_EQ(cudaMemcpy(to, from, bytes_, cudaMemcpyDefault), cudaSuccess);
#endif
    }
  }

  size_t bytes_;
  std::shared_ptr<void> memory_;
};

// The major version of the first GPU's compute capability, or 0.
inline int gpu_generation() {
  int major = 0;
#ifdef RAGTILE_HAS_CUDA
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
#endif
  return major;
}

}  // namespace ragtile
