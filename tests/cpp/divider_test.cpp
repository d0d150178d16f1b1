#include "formats/divider.hpp"

#include <gtest/gtest.h>

#include <random>

#include "cpu/parallel.hpp"
#include "formats/numbers.hpp"

namespace ragtile::formats {
namespace {

template <class Element = E4M3>
float divide(float x, float step) {
  float values[] = {x};
  Divider(step, std::abs(x), Element::kQuotientLimit).divide(values);
  return values[0];
}

// Scaling by a power of two changes nothing within FP32's normal range, so mantissas
// are all there is to try. A code can only change if a quotient is next to a rounding boundary, and
// those of E4M3 and E2M1 are all multiples of 1/16 times a power of two.
TEST(Divider, EqualsDivisionNextToEveryBoundaryForEveryStep) {
  constexpr int kStepsPerTask = 1 << 12;
  constexpr int kTasks = (1 << kFloatMantissaBits) / kStepsPerTask;
  std::vector<int> mismatches(kTasks);
  cpu::parallel_for(cpu::best_instruction_set(), kTasks, 1, [&](int64_t task) {
    int count = 0;
    for (int sixteenths = 16; sixteenths < 32; ++sixteenths) {
      for (int places = -4; places <= 4; ++places) {
        for (int i = 0; i < kStepsPerTask; ++i) {
          const float step = float_of(bits_of(1) + static_cast<int>(task) * kStepsPerTask + i);
          const float x = float_of(bits_of(step * static_cast<float>(sixteenths) / 16) + places);
          count += divide(x, step) != x / step ? 1 : 0;
        }
      }
    }
    mismatches[task] = count;
  });
  EXPECT_EQ(mismatches, std::vector<int>(kTasks));
}

TEST(Divider, GivesTheCodesOfDivisionAtAnyMagnitude) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 4'000'000; ++trial) {
    const float step = float_of(random() % kFloatInfinity);
    const float near = step * float_of(bits_of(0x1p-12F) + random() % (22 << kFloatMantissaBits));
    const float x = trial % 2 == 0 ? near : float_of(random());
    if (step == 0 || !is_finite(x)) continue;
    ASSERT_EQ(E4M3::encode(divide(x, step)), E4M3::encode(x / step)) << x << " / " << step;
    ASSERT_LT(std::abs(divide<E2M1>(x, step)), 7);
    ASSERT_EQ(E2M1::encode(divide<E2M1>(x, step)), E2M1::encode(x / step)) << x << " / " << step;
  }
}

TEST(Divider, KeepsTheSignOfZero) {
  for (const float step : {0x1p-149F, 0x1p-126F, 0x1p-60F, 3.0F, 0x1p127F}) {
    EXPECT_EQ(bits_of(divide(0.0F, step)), 0);
    EXPECT_EQ(bits_of(divide(-0.0F, step)), kFloatSign);
  }
}

}  // namespace
}  // namespace ragtile::formats
