// Quantizes rows and weights and multiplies ragged groups: on a GPU, or else on the CPU.
#include <ragtile/ragtile.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "arena.hpp"

int main() try {
  constexpr int64_t kGroups = 3, kM = 200, kN = 128, kK = 256;
  constexpr int32_t kEnds[kGroups] = {3, 3, 200};

  Arena arena;
  const auto x = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {kM, kK});
  const auto w = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {kGroups, kN, kK});
  const auto offs = arena.make<int32_t>(RAGTILE_DTYPE_INT32, {kGroups});
  const auto y = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {kM, kN});
  const ragtile::Quantized a{.format = RAGTILE_FORMAT_FP8_1X128,
                             .data = arena.make<uint8_t>(RAGTILE_DTYPE_FLOAT8_E4M3, {kM, kK}),
                             .scales = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {kM, kK / 128})};
  const ragtile::Quantized b{
      .format = RAGTILE_FORMAT_FP8_128X128,
      .data = arena.make<uint8_t>(RAGTILE_DTYPE_FLOAT8_E4M3, {kGroups, kN, kK}),
      .scales = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {kGroups, kN / 128, kK / 128})};

  // Every row is ones, and every weight of group g is g + 1.
  std::fill_n(static_cast<float*>(x.data), kM * kK, 1.0F);
  for (int g = 0; g < kGroups; ++g) {
    std::fill_n(static_cast<float*>(w.data) + g * kN * kK, kN * kK, static_cast<float>(g + 1));
  }
  std::copy_n(kEnds, kGroups, static_cast<int32_t*>(offs.data));

  ragtile::quantize(x, a);
  ragtile::quantize(w, b);
  ragtile::grouped_gemm(a, b, offs, y);
  arena.wait();

  const auto* result = static_cast<const float*>(y.data);
  const float first = result[0], last = result[kM * kN - 1];
  std::cout << "on the " << (arena.on_gpu() ? "GPU" : "CPU") << ": first output " << first
            << ", last " << last << '\n';
  return std::abs(first - kK) < 1 && std::abs(last - 3 * kK) < 1 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
