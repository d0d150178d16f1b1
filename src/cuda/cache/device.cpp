// Pinned memory, and the streams and events that order an expert cache's calls.
#include <array>
#include <utility>

#include "cuda/backend.hpp"
#include "cuda/runtime/context.hpp"

namespace ragtile::gpu {
namespace {

using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

// Its copy should start before a GEMM has taken every SM.
Stream make_urgent_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "create a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "create a stream");
  return {stream, cudaStreamDestroy};
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

// Eager and captured calls have one each, since neither kind can wait for the other's events.
struct Timeline {
  Stream side = make_urgent_stream();
  Event step = make_event();
  Event last_call = make_event();
  cudaStream_t last_stream = nullptr;
  unsigned long long capture = 0;  // that recorded `last_call`, if one did

  void put_after(cudaStream_t later, cudaStream_t earlier) const {
    check(cudaEventRecord(step.get(), earlier), "order a prefetch");
    check(cudaStreamWaitEvent(later, step.get()), "order a prefetch");
  }
};

class Device : public CacheDevice {
 public:
  explicit Device(int index) : index_(index) {}

  HostMemory allocate(size_t bytes) override {
    const DeviceScope scope({index_});
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "pin host memory for the experts");
    return {static_cast<std::byte*>(memory), [](std::byte* pinned) { cudaFreeHost(pinned); }};
  }

  void synchronize() override {
    const DeviceScope scope({index_});
    check(cudaDeviceSynchronize(), "wait for the expert cache's calls");
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const DeviceScope scope({index_});
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy for the expert cache");
  }

  void clear(void* memory, size_t bytes) override {
    const DeviceScope scope({index_});
    check(cudaMemset(memory, 0, bytes), "clear the expert cache");
    synchronize();
  }

  bool begin_call(void* stream) override {
    const DeviceScope scope({index_, stream});
    cudaStreamCaptureStatus status{};
    unsigned long long capture = 0;
    check(cudaStreamGetCaptureInfo(scope.stream(), &status, &capture), "inspect the stream");
    is_captured_ = status != cudaStreamCaptureStatusNone;
    Timeline& own = timeline();
    // A needless wait would give a graph an edge beside its chain of kernels.
    const bool is_other_stream = std::exchange(own.last_stream, scope.stream()) != scope.stream();
    const bool can_wait = !is_captured_ || std::exchange(own.capture, capture) == capture;
    if (is_other_stream && can_wait)
      check(cudaStreamWaitEvent(scope.stream(), own.last_call.get()), "order the cache's calls");
    return is_captured_;
  }

  void* fork(void* stream) override {
    const DeviceScope scope({index_, stream});
    timeline().put_after(timeline().side.get(), scope.stream());
    return timeline().side.get();
  }

  void join(void* stream) override {
    const DeviceScope scope({index_, stream});
    timeline().put_after(scope.stream(), timeline().side.get());
  }

  void end_call(void* stream) override {
    const DeviceScope scope({index_, stream});
    check(cudaEventRecord(timeline().last_call.get(), scope.stream()), "order the cache's calls");
  }

 private:
  Timeline& timeline() { return timelines_[is_captured_ ? 1 : 0]; }

  int index_;
  std::array<Timeline, 2> timelines_;
  bool is_captured_ = false;
};

}  // namespace

std::unique_ptr<CacheDevice> make_cache_device(Queue queue) {
  const DeviceScope scope(queue);
  return std::make_unique<Device>(queue.device);
}

}  // namespace ragtile::gpu
