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

uint32_t* Counters::for_stream(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  Id capture = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture), "inspect the stream");
  const bool capturing = status == cudaStreamCaptureStatusActive;
  // A stream cannot be asked for its id during a capture; its handle is unique for that long.
  Id id = reinterpret_cast<uintptr_t>(stream);
  if (!capturing) check(cudaStreamGetId(stream, &id), "identify the stream");

  const std::lock_guard lock(mutex_);
  StreamCounters& counters = streams_[id];
  if (!capturing) {
    if (counters.eager == nullptr) counters.eager = take();
    return counters.eager;
  }
  if (counters.capture != capture) {
    counters.captured = take();
    counters.capture = capture;
  }
  return counters.captured;
}

uint32_t* Counters::take() {
  if (unused_.empty()) unused_ = allocate_zeros();
  uint32_t* counter = unused_.data();
  unused_ = unused_.subspan(1);
  return counter;
}

}  // namespace ragtile::gpu
