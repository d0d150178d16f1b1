// The expert cache, through the C++ interface.
#include <gmock/gmock.h>

#include "small_layer.hpp"

namespace ragtile::small {
namespace {

using Caching = OnBackend;

// Three layers with the same values, in a pool of exactly the size that `slots` needs.
template <class Format>
struct CachedLayers {
  CachedLayers(const Layer<Format>& layer, int32_t slots)
      : bytes(ExpertCache::size_for(layer.gate_up.view, layer.down.view, slots)),
        pool(layer.hidden.view.device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)}),
        cache(pool.view.data, bytes, pool.view.device) {
    for (auto& pair : pairs) pair = cache.add(layer.gate_up.view, layer.down.view);
  }

  size_t bytes;
  Buffer pool;
  ExpertCache cache;
  std::array<std::pair<Quantized, Quantized>, 3> pairs{};
};

template <class Format>
void expect_bits_of_resident(Device device) {
  Buffer bias(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kWidth});
  fill_randomly(bias, 1);
  const MoeOptions options{.down_bias = bias.view};
  for (const auto& [tokens, slots] : {std::pair{1, 2}, {5, 4}, {5, 1}, {40, 3}, {100, 7}}) {
    Layer<Format> layer(device, Format::kId, tokens, 128);
    const auto inputs = layer.hidden.read();
    layer.run_with(options, layer.hidden.view);
    const auto wanted = layer.hidden.read();
    const CachedLayers<Format> cached(layer, slots);
    for (size_t call = 0; call < 4; ++call) {
      std::tie(layer.gate_up.view, layer.down.view) = cached.pairs[call % cached.pairs.size()];
      layer.hidden.write(inputs);
      layer.run_with(options, layer.hidden.view);
      EXPECT_EQ(layer.hidden.read(), wanted) << tokens << " tokens, " << slots << " slots";
    }
    EXPECT_EQ(cached.cache.stats().slots, slots);
    EXPECT_GT(cached.cache.stats().misses, 0);
  }
}

TEST_P(Caching, GivesTheBitsOfResidentExperts) {
  expect_bits_of_resident<formats::Fp8_128x128>(GetParam().device);
  expect_bits_of_resident<formats::Nvfp4>(GetParam().device);
}

TEST_P(Caching, UpdatesOnlyItsOwnStacks) {
  Layer<formats::Fp8_128x128> layer(GetParam().device, RAGTILE_FORMAT_FP8_128X128, 5, 128);
  CachedLayers cached(layer, 6);
  const Quantized down = layer.down.view;
  EXPECT_THAT([&] { cached.cache.update(down, down); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("not a stack that this cache")));

  std::tie(layer.gate_up.view, layer.down.view) = cached.pairs[0];
  layer.run_with(ragtile_format{});
  layer.down.data.write(std::vector<uint8_t>(layer.down.data.size()));
  cached.cache.update(layer.down.view, down);
  layer.run_with(ragtile_format{});
  for (const auto number : layer.hidden.read<formats::BFloat16>()) ASSERT_EQ(number.value(), 0);
}

INSTANTIATE_TEST_SUITE_P(, Caching,
                         testing::Values(Backend{"cpu"}, Backend{"cuda", {RAGTILE_DEVICE_CUDA}}),
                         kName);

}  // namespace
}  // namespace ragtile::small
