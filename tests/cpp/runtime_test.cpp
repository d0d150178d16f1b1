// Unusual ways to use a GPU: an old driver, a capture from two threads, and a small partition.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <iostream>
#include <numeric>
#include <set>
#include <thread>

#include "api/internal.hpp"
#include "buffer.hpp"
#include "cuda/runtime/context.hpp"

namespace ragtile::gpu {
namespace {

constexpr Device kGpu{RAGTILE_DEVICE_CUDA, 0};

// A process loads its driver once, so the test starts a new one.
// NOLINTBEGIN(concurrency-mt-unsafe): death tests run first, before any thread starts
TEST(RuntimeDeathTest, AnOldDriverIsNamedWithItsRemedy) {
  const auto report = [] {
    if (!supports(kGpu, RAGTILE_FORMAT_BFLOAT16, RAGTILE_FORMAT_MXFP4))
      std::cerr << ragtile_last_error();
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv("LD_PRELOAD", RAGTILE_OLD_DRIVER, 1);
  EXPECT_EXIT(report(), testing::ExitedWithCode(0), "driver supports CUDA 11.4.*install driver 5");
  unsetenv("LD_PRELOAD");
}
// NOLINTEND(concurrency-mt-unsafe)

class Runtime : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_generation() < 8) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(Runtime, ThreadsForkedIntoOneCaptureGetTheirOwnCounters) {
  const auto counter = [] {
    return DeviceScope({0, cudaStreamPerThread}).context().counters.for_launch(cudaStreamPerThread);
  };
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), "capture");
  const uint32_t* first = counter();
  const uint32_t* second = nullptr;
  check(cudaEventRecord(event, cudaStreamPerThread), "fork");
  std::thread([&] {
    check(cudaStreamWaitEvent(cudaStreamPerThread, event), "fork");
    EXPECT_TRUE(is_capturing(cudaStreamPerThread));
    second = counter();
  }).join();
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(cudaStreamPerThread, &graph);
  cudaGraphDestroy(graph);
  cudaEventDestroy(event);
  cudaGetLastError();  // the second thread's stream ended with it
  EXPECT_NE(first, second);
}

TEST_F(Runtime, AGraphKeepsItsCounterUntilItIsDestroyed) {
  const auto capture = [](cudaGraphExec_t* instance) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), "capture");
    const uint32_t* counter =
        DeviceScope({0, cudaStreamPerThread}).context().counters.for_launch(cudaStreamPerThread);
    check(cudaStreamEndCapture(cudaStreamPerThread, &graph), "capture");
    if (instance != nullptr) check(cudaGraphInstantiate(instance, graph), "instantiate");
    cudaGraphDestroy(graph);
    return counter;
  };
  cudaGraphExec_t instance = nullptr;
  const uint32_t* kept = capture(&instance);
  constexpr size_t kGraphs = 4000;
  std::set<const uint32_t*> counters;
  for (size_t i = 0; i < kGraphs; ++i) counters.insert(capture(nullptr));
  cudaGraphExecDestroy(instance);
  EXPECT_FALSE(counters.contains(kept));
  EXPECT_LT(counters.size(), kGraphs / 2);  // CUDA returns them from a thread of its own
}

#define RAGTILE_CALL_DRIVER(name, version, ...) \
  check(look_up<PFN_##name##_v##version>(#name, version)(__VA_ARGS__), #name)

// Makes current a green context whose SMs are too few for a cluster of 8.
class SmallPartition {
 public:
  SmallPartition() {
    CUdevResource all{};
    CUdevResource part{};
    CUdevResourceDesc description = nullptr;
    CUcontext context = nullptr;
    unsigned parts = 1;
    check(driver().current_context(&previous_), "get the context");
    RAGTILE_CALL_DRIVER(cuDeviceGetDevResource, 12040, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    RAGTILE_CALL_DRIVER(cuDevSmResourceSplitByCount, 12040, &part, &parts, &all, nullptr,
                        CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 2);
    RAGTILE_CALL_DRIVER(cuDevResourceGenerateDesc, 12040, &description, &part, 1);
    RAGTILE_CALL_DRIVER(cuGreenCtxCreate, 12040, &green_, description, 0,
                        CU_GREEN_CTX_DEFAULT_STREAM);
    RAGTILE_CALL_DRIVER(cuCtxFromGreenCtx, 12040, &context, green_);
    check(driver().set_context(context), "enter the partition");
  }
  SmallPartition(const SmallPartition&) = delete;
  SmallPartition& operator=(const SmallPartition&) = delete;

  ~SmallPartition() {
    cudaDeviceSynchronize();
    driver().set_context(previous_);
    destroy_(green_);
  }

 private:
  CUcontext previous_ = nullptr;
  CUgreenCtx green_ = nullptr;
  PFN_cuGreenCtxDestroy_v12040 destroy_ =
      look_up<PFN_cuGreenCtxDestroy_v12040>("cuGreenCtxDestroy", 12040);
};

TEST_F(Runtime, SortsManySlotsInAPartitionOfTwoSms) {
  constexpr int kSlots = 5000;
  Buffer ids(kGpu, RAGTILE_DTYPE_INT32, {kSlots, 1});
  const Buffer ends(kGpu, RAGTILE_DTYPE_INT32, {2});
  const Buffer rows(kGpu, RAGTILE_DTYPE_INT32, {kSlots, 1});
  std::vector<int32_t> experts(kSlots);
  std::vector<int32_t> expected(kSlots);
  for (int slot = 0; slot < kSlots; ++slot) {
    experts[slot] = slot % 2;
    expected[slot] = slot % 2 * (kSlots / 2) + slot / 2;
  }
  ids.write(experts);
  {
    const SmallPartition partition;
    internal::sort(ids.view, ends.view, rows.view, nullptr);
  }
  EXPECT_EQ(ends.read<int32_t>(), (std::vector{kSlots / 2, kSlots}));
  EXPECT_EQ(rows.read<int32_t>(), expected);
}

}  // namespace
}  // namespace ragtile::gpu
