#include "cuda/runtime/counters.hpp"

#include <memory>

#include "cuda/runtime/driver.hpp"

namespace ragtile::gpu {
namespace {

constexpr size_t kCountersPerChunk = 1024;

// Allows this thread to allocate while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Never freed: a graph may be replayed until the context ends.
std::span<uint32_t> allocate_zeros() {
  constexpr size_t kBytes = kCountersPerChunk * sizeof(uint32_t);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(cudaMalloc(&memory, kBytes), "allocate tile counters");
  // A stream of its own neither joins a capture nor waits for the caller's work.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, cudaStreamDestroy);
  check(cudaMemsetAsync(memory, 0, kBytes, stream), "clear tile counters");
  check(cudaStreamSynchronize(stream), "clear tile counters");
  return {static_cast<uint32_t*>(memory), kCountersPerChunk};
}

}  // namespace

uint32_t* Counters::for_launch(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  if (is_capturing(stream)) return take();
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "identify the stream");
  uint32_t*& counter = by_stream_[id];
  if (counter == nullptr) counter = take();
  return counter;
}

uint32_t* Counters::take() {
  if (unused_.empty()) unused_ = allocate_zeros();
  uint32_t* counter = unused_.data();
  unused_ = unused_.subspan(1);
  return counter;
}

}  // namespace ragtile::gpu
