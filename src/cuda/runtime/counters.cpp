#include "cuda/runtime/counters.hpp"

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

// Never freed, since cudaFree would wait for the device.
uint32_t* allocate_zeros() {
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
  return static_cast<uint32_t*>(memory);
}

}  // namespace

uint32_t* Counters::for_launch(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "inspect the stream");
  if (status != cudaStreamCaptureStatusNone) return lend_to(graph);
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "identify the stream");
  const std::scoped_lock lock(mutex_);
  uint32_t*& counter = by_stream_[id];
  if (counter == nullptr) counter = pool_->take();
  return counter;
}

uint32_t* Counters::lend_to(cudaGraph_t graph) {
  struct Loan {
    std::shared_ptr<Pool> pool;
    uint32_t* counter;
  };
  // CUDA calls this once the graph, its copies and their runs have all ended.
  const auto end = [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    loan->pool->give_back(loan->counter);
  };
  uint32_t* const counter = pool_->take();
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Loan{pool_, counter}, end, 1,
                             cudaUserObjectNoDestructorSync),
        "lend a tile counter to a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "lend a tile counter to a graph");
  return counter;
}

uint32_t* Counters::Pool::take() {
  std::unique_lock lock(mutex);
  if (unused.empty()) {
    lock.unlock();  // CUDA's own thread calls give_back, and must not wait for a call to CUDA
    uint32_t* const chunk = allocate_zeros();
    lock.lock();
    for (size_t i = 0; i < kCountersPerChunk; ++i) unused.push_back(chunk + i);
  }
  uint32_t* const counter = unused.back();
  unused.pop_back();
  return counter;
}

void Counters::Pool::give_back(uint32_t* counter) {
  const std::scoped_lock lock(mutex);
  unused.push_back(counter);
}

}  // namespace ragtile::gpu
