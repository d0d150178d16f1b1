// What serving engines ask of the expert layer, through the C++ interface.
#include <gmock/gmock.h>

#include "small_layer.hpp"

namespace ragtile::small {
namespace {

using Fp8Layer = Layer<formats::Fp8_128x128>;
using Serving = OnBackend;

struct QuantizedRows {
  explicit QuantizedRows(const Tensor& plain)
      : data(plain.device, RAGTILE_DTYPE_FLOAT8_E4M3, {plain.shape[0], kWidth}),
        scales(plain.device, RAGTILE_DTYPE_FLOAT32, {plain.shape[0], ceil_div(kWidth, 128)}) {
    quantize(plain, {RAGTILE_FORMAT_FP8_1X128, data.view, scales.view});
  }

  Buffer data;
  Buffer scales;
};

// A matrix as a stack with some rows for each expert.
Tensor by_expert(const Tensor& rows) {
  return tensor(rows.data, rows.dtype, {kExperts, rows.shape[0] / kExperts, rows.shape[1]},
                rows.device);
}

TEST_P(Serving, GetsTheSameBitsFromQuantizedTokensAndMappedIds) {
  const Device device = GetParam().device;
  Buffer map(device, RAGTILE_DTYPE_INT32, {kExperts + 1});
  map.write(std::vector<int32_t>{-1, 2, 1, 0});
  for (const auto& [tokens, inner, max_sms] : kCases) {
    const Fp8Layer plain(device, RAGTILE_FORMAT_FP8_128X128, tokens, inner);
    plain.run_with({}, max_sms);

    Fp8Layer served(device, RAGTILE_FORMAT_FP8_128X128, tokens, inner);
    std::vector<int64_t> ids = served.ids.read<int64_t>();
    for (int64_t& id : ids) id = kExperts - id;
    served.ids.write(ids);
    const QuantizedRows rows(served.hidden.view);
    served.run_with({.max_sms = max_sms, .hidden_scales = rows.scales.view, .expert_map = map.view},
                    rows.data.view);
    EXPECT_EQ(served.hidden.read(), plain.hidden.read()) << tokens << " tokens, I " << inner;
  }
}

// Expects the masked layer, in place, to give the bits of `moe` for the rows that it is given.
template <class Format>
void expect_masked_like_routed(Device device, int64_t inner, MoeOptions options, bool quantizes) {
  constexpr int64_t kCapacity = 140;
  const std::vector<int32_t> numbers{131, 0, 7};
  const auto make = [&] {
    Layer<Format> layer(device, Format::kId, kExperts * kCapacity, inner);
    if (options.ungated) layer.drop_up_rows();
    return layer;
  };
  Layer<Format> routed = make();
  std::vector<int64_t> ids(routed.ids.size(), kExperts);
  for (int64_t expert = 0; expert < kExperts; ++expert) {
    for (int64_t row = 0; row < numbers[expert]; ++row)
      ids[(expert * kCapacity + row) * kTopK] = expert;
  }
  routed.ids.write(ids);
  routed.weights.write(std::vector<float>(ids.size(), 1));
  routed.run_with(options, routed.hidden.view);

  const Layer<Format> masked = make();
  Buffer counts(device, RAGTILE_DTYPE_INT32, {kExperts});
  counts.write(numbers);
  const QuantizedRows codes(masked.hidden.view);
  if (quantizes) options.hidden_scales = by_expert(codes.scales.view);
  const Tensor rows = by_expert(quantizes ? codes.data.view : masked.hidden.view);
  const size_t bytes =
      masked_moe_workspace_size(rows, masked.gate_up.view, masked.down.view, options);
  const Buffer workspace(device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)});
  masked_moe(rows, masked.gate_up.view, masked.down.view, counts.view,
             by_expert(masked.hidden.view), workspace.view.data, bytes, options);
  EXPECT_EQ(masked.hidden.read(), routed.hidden.read())
      << "format " << masked.down.view.format << ", I " << inner;
}

TEST_P(Serving, HasAMaskedLayerWithTheBitsOfTheRoutedOne) {
  const Device device = GetParam().device;
  const MoeOptions relu2{.gating = {RAGTILE_ACTIVATION_RELU2}, .ungated = true};
  for (const int64_t inner : {96, 128}) {
    expect_masked_like_routed<formats::Fp8_128x128>(device, inner, {}, false);
    expect_masked_like_routed<formats::Fp8_128x128>(device, inner, {}, true);
    expect_masked_like_routed<formats::Mxfp4>(
        device, inner, {.activation_format = RAGTILE_FORMAT_FP8_1X128}, true);
    expect_masked_like_routed<formats::Nvfp4>(device, inner, {}, false);
    expect_masked_like_routed<formats::Nvfp4>(device, inner, relu2, false);
  }
}

TEST_P(Serving, RunsExpertsThatHaveNoUpRows) {
  for (const auto& [tokens, inner, max_sms] : kCases) {
    for (const ragtile_format rows : {RAGTILE_FORMAT_BFLOAT16, RAGTILE_FORMAT_FP8_1X128}) {
      Layer<formats::Mxfp4> layer(GetParam().device, RAGTILE_FORMAT_MXFP4, tokens, inner);
      layer.drop_up_rows();
      layer.run_with({.gating = {RAGTILE_ACTIVATION_RELU2},
                      .max_sms = max_sms,
                      .activation_format = rows,
                      .ungated = true},
                     layer.hidden.view);
      expect_close(layer, rows == RAGTILE_FORMAT_BFLOAT16 ? kBf16Tolerance : kFp8Tolerance);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Serving,
                         testing::Values(Backend{"cpu"}, Backend{"cuda", {RAGTILE_DEVICE_CUDA}}),
                         kName);

TEST(ServingOptions, AreRefusedWhereTheyMeanNothing) {
  const Layer<formats::Nvfp4> layer({}, RAGTILE_FORMAT_NVFP4, kExperts, 128);
  const auto refuses = [](const char* message) {
    return testing::ThrowsMessage<Error>(testing::HasSubstr(message));
  };
  const auto routed = [&](const MoeOptions& options) {
    return [&, options] { layer.run_with(options, layer.hidden.view); };
  };
  EXPECT_THAT(routed({.keep_tail = true}), refuses("keep_tail is set"));
  EXPECT_THAT(routed({.gating = {.clamp = 7}, .ungated = true}), refuses("not gated"));
  EXPECT_THAT(routed({.expert_map = layer.ids.view}), refuses("expert_map"));
  const QuantizedRows rows(layer.hidden.view);
  const auto quantized = [&] {
    layer.run_with({.hidden_scales = rows.scales.view}, rows.data.view);
  };
  EXPECT_THAT(quantized, refuses("gate_up in nvfp4 takes plain rows"));
  const auto masked = [&] {
    masked_moe_workspace_size(by_expert(layer.hidden.view), layer.gate_up.view, layer.down.view,
                              {.expert_map = layer.ids.view});
  };
  EXPECT_THAT(masked, refuses("expert_map is given"));
}

}  // namespace
}  // namespace ragtile::small
