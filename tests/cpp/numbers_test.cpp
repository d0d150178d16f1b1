#include <gtest/gtest.h>

#include "oracles.hpp"

namespace ragtile::formats {
namespace {

void expect_same_value(float actual, float expected, uint32_t code) {
  EXPECT_TRUE(bits_of(actual) == bits_of(expected) || (is_nan(actual) && is_nan(expected)))
      << "code " << code << " gives " << actual << ", not " << expected;
}

// Every rounding boundary of every type has at most 12 significant bits, but for Float16's
// subnormals fewer still. So this covers each one, and every BFloat16 and Float16 value.
TEST(Numbers, EncodeAsTheToolkitDoesAroundEveryBoundary) {
  for (uint32_t top = 0; top < 1U << 20; ++top) {
    for (const int places : {-2, -1, 0, 1, 2}) {
      const float x = float_of((top << 12) + places);
      ASSERT_EQ(differing_encoders(x), 0) << std::hexfloat << x;
    }
  }
}

TEST(Numbers, DecodeAsTheToolkitDoes) {
  for (uint32_t code = 0; code < 1 << 16; ++code) {
    const auto half = static_cast<uint16_t>(code);
    expect_same_value(Float16{half}.value(), __half2float(__half_raw{half}), code);
    expect_same_value(BFloat16{half}.value(), __bfloat162float(__nv_bfloat16_raw{half}), code);
  }
  for (uint32_t code = 0; code < 256; ++code) {
    const auto byte = static_cast<uint8_t>(code);
    expect_same_value(E4M3{byte}.value(), __half2float(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3)),
                      code);
    expect_same_value(E8M0{byte}.value(), __bfloat162float(__nv_cvt_e8m0_to_bf16raw(byte)), code);
    expect_same_value(E2M1::decode(byte),
                      __half2float(__nv_cvt_fp4_to_halfraw(byte % 16, __NV_E2M1)), code);
  }
}

}  // namespace
}  // namespace ragtile::formats
