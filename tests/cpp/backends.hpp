// Runs a test on every backend and instruction set.
#pragma once

#include <algorithm>

#include "buffer.hpp"
#include "cpu/backend.hpp"

namespace ragtile {

using cpu::InstructionSet;

struct Backend {
  const char* name;
  Device device;
  InstructionSet set;
};

constexpr Backend kBaseline{"baseline", {}, InstructionSet::kBaseline};

template <class Make>
auto generate(const Buffer& buffer, Make make) {
  std::vector<decltype(make())> elements(buffer.size());
  std::ranges::generate(elements, make);
  return elements;
}

class OnBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (on_gpu() && gpu_generation() < 8) GTEST_SKIP() << "needs a GPU";
    if (GetParam().set > cpu::best_instruction_set()) GTEST_SKIP() << "needs " << GetParam().name;
  }

  static bool on_gpu() { return GetParam().device.type == RAGTILE_DEVICE_CUDA; }
};

inline const auto kBackends = testing::Values(kBaseline, Backend{"avx2", {}, InstructionSet::kAvx2},
                                              Backend{"avx512", {}, InstructionSet::kAvx512},
                                              Backend{"cuda", {RAGTILE_DEVICE_CUDA, 0}, {}});
inline const auto kName = [](const auto& test) { return test.param.name; };

}  // namespace ragtile
