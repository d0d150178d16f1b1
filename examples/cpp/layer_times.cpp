// Times a router and an NVFP4 expert layer as a C program calls them: on a GPU, or else on the CPU.
#include <ragtile/ragtile.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <span>

#include "arena.hpp"

namespace {

struct Shape {
  const char* name;
  int64_t experts, hidden, inner, top_k;
};

ragtile::Tensor filled(const ragtile::Tensor& tensor, auto value) {
  auto* const first = static_cast<decltype(value())*>(tensor.data);
  std::generate_n(first, tensor.shape[0] * tensor.strides[0], value);
  return tensor;
}

// Every weight is 1 / k, so a row of equal values keeps them.
ragtile::Quantized averages(Arena& arena, int64_t experts, int64_t n, int64_t k) {
  constexpr uint8_t kTwoOnes = 0x22, kOne = 0x38;  // in E2M1 and in E4M3
  const auto data = arena.make<uint8_t>(RAGTILE_DTYPE_UINT8, {experts, n, k / 2});
  const auto scales = arena.make<uint8_t>(RAGTILE_DTYPE_FLOAT8_E4M3, {experts, n, k / 16});
  const auto global_scale = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {experts});
  return {.format = RAGTILE_FORMAT_NVFP4,
          .data = filled(data, [] { return kTwoOnes; }),
          .scales = filled(scales, [] { return kOne; }),
          .global_scale = filled(global_scale, [k] { return 1.0F / k; })};
}

// The median of seven rounds. On a GPU, a call returns before its work is done.
void report(const Arena& arena, const char* function, auto call) {
  using Clock = std::chrono::steady_clock;
  const int calls = arena.on_gpu() ? 100 : 3;
  std::array<double, 7> returned{}, done{};
  for (size_t round = 0; round < done.size(); ++round) {
    const auto each = [calls, start = Clock::now()] {
      return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / calls;
    };
    for (int i = 0; i < calls; ++i) call();
    returned[round] = each();
    arena.wait();
    done[round] = each();
  }
  std::ranges::sort(returned);
  std::ranges::sort(done);
  std::printf("  %-13s returns in %8.1f us, and is done in %8.1f\n", function, returned[3],
              done[3]);
}

void time_layer(const Shape& shape, int64_t tokens) {
  constexpr uint16_t kOne = 0x3F80;  // in BF16
  const auto [name, experts, h, inner, top_k] = shape;
  Arena arena;
  std::mt19937 random(0);
  const auto hidden =
      filled(arena.make<uint16_t>(RAGTILE_DTYPE_BFLOAT16, {tokens, h}), [] { return kOne; });
  const auto router = filled(arena.make<uint16_t>(RAGTILE_DTYPE_BFLOAT16, {experts, h}),
                             [&]() -> uint16_t { return 0x3C00 + random() % 128; });
  const auto gate_up = averages(arena, experts, 2 * inner, h);
  const auto down = averages(arena, experts, h, inner);
  const auto ids = arena.make<int32_t>(RAGTILE_DTYPE_INT32, {tokens, top_k});
  const auto weights = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {tokens, top_k});
  const auto out = arena.make<float>(RAGTILE_DTYPE_FLOAT32, {tokens, h});
  const size_t bytes = std::max(ragtile::route_workspace_size(hidden, router),
                                ragtile::moe_workspace_size(hidden, gate_up, down, ids));
  void* workspace = arena.make<uint8_t>(RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)}).data;

  std::printf("%s, %d tokens, on the %s:\n", name, static_cast<int>(tokens),
              arena.on_gpu() ? "GPU" : "CPU");
  report(arena, "ragtile_route",
         [&] { ragtile::route(hidden, router, weights, ids, workspace, bytes); });
  // Equal tokens chose the same experts, which real ones would not.
  filled(ids, [&] { return static_cast<int32_t>(random() % shape.experts); });
  report(arena, "ragtile_moe",
         [&] { ragtile::moe(hidden, gate_up, down, ids, weights, out, workspace, bytes); });

  const float silu_of_one = 1 / (1 + std::exp(-1.0F));
  for (const float value : std::span(static_cast<const float*>(out.data), tokens * h)) {
    if (!(std::abs(value - silu_of_one) < 0.01F)) throw std::runtime_error("the result is wrong");
  }
}

}  // namespace

int main() try {
  for (const Shape& shape : {Shape{"tiny", 8, 128, 128, 2}, {"granite-1b", 32, 1024, 512, 8}}) {
    for (const int64_t tokens : {1, 64}) time_layer(shape, tokens);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
