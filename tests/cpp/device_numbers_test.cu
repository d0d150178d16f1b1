#include <gtest/gtest.h>

#include "cuda/ptx/convert.cuh"
#include "formats/divider.hpp"
#include "oracles.hpp"

namespace ragtile::formats {
namespace {

__device__ uint32_t differences;

// The portable encoders, which are what sm_80 runs, and the packed ones of this GPU.
__global__ void compare_encoders() {
  for (uint32_t low = 0; low < 256; ++low) {
    const float x = float_of((blockIdx.x * 256 + threadIdx.x) << 8 | low);
    uint32_t differing = differing_encoders(x);
    if (!is_nan(x)) {
      const float run[8] = {x, 0, -x, 0, 0, 0, 0, x};
      const uint32_t e4m3 = toolkit_e4m3(x) | toolkit_e4m3(-x) << 16;
      const uint32_t e2m1 = toolkit_e2m1(x) * 0x1000'0001 | toolkit_e2m1(-x) << 8;
      differing |= (E4M3::encode(x) != toolkit_e4m3(x)) << 7;
      differing |= (gpu::ptx::encode_word(E4M3{}, run) != e4m3) << 5;
      differing |= (fabsf(x) < 7 && gpu::ptx::encode_word(E2M1{}, run) != e2m1) << 6;
    }
    if (differing != 0) atomicOr(&differences, differing);
  }
}

// Every mantissa of the dividend, by 65,536 steps spread over all mantissas.
__global__ void compare_division() {
  const float step = float_of(bits_of(1) + blockIdx.x * 128 + blockIdx.x % 128);
  const Divider divider(step, 2, E4M3::kQuotientLimit);
  for (uint32_t mantissa = threadIdx.x; mantissa < 1 << kFloatMantissaBits; mantissa += 256) {
    const float x = float_of(bits_of(1) + mantissa);
    float quotients[] = {x};
    divider.divide(quotients);
    if (quotients[0] != x / step) atomicOr(&differences, 1);
  }
}

class DeviceNumbers : public testing::Test {
 protected:
  void SetUp() override {
    const uint32_t none = 0;
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess) GTEST_SKIP() << "needs a GPU";
    ASSERT_EQ(cudaMemcpyToSymbol(differences, &none, sizeof none), cudaSuccess);
  }

  static void expect_no_differences() {
    uint32_t found = 0;
    ASSERT_EQ(cudaGetLastError(), cudaSuccess);
    ASSERT_EQ(cudaMemcpyFromSymbol(&found, differences, sizeof found), cudaSuccess);
    EXPECT_EQ(found, 0U);
  }
};

TEST_F(DeviceNumbers, EncodeEveryFloatAsTheToolkitDoes) {
  compare_encoders<<<1 << 16, 256>>>();
  expect_no_differences();
}

TEST_F(DeviceNumbers, DividerEqualsDivision) {
  compare_division<<<1 << 16, 256>>>();
  expect_no_differences();
}

}  // namespace
}  // namespace ragtile::formats
