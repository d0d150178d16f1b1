// The expert layer through the C++ interface, in a workspace of exactly the size that it asks for.
#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "small_layer.hpp"

namespace ragtile::small {
namespace {

template <class Format>
void expect_close(Device device, ragtile_format format, const Case& test) {
  const Layer<Format> layer(device, format, test.tokens, test.inner);
  layer.run(static_cast<int64_t>(layer.workspace_size()), {.max_sms = test.max_sms});
  expect_close(layer, Format::kBlockRows > 1 ? kFp8Tolerance : kBf16Tolerance);
}

using Moe = OnBackend;

TEST_P(Moe, IsCloseToFloat64) {
  const Device device = GetParam().device;
  for (const Case& test : kCases) {
    expect_close<formats::Fp8_128x128>(device, RAGTILE_FORMAT_FP8_128X128, test);
    expect_close<formats::Mxfp8>(device, RAGTILE_FORMAT_MXFP8, test);
    expect_close<formats::Mxfp4>(device, RAGTILE_FORMAT_MXFP4, test);
    expect_close<formats::Nvfp4>(device, RAGTILE_FORMAT_NVFP4, test);
  }
}

TEST_P(Moe, TakesFp8ActivationsForWeightsWithBlocksInEachRow) {
  const Device device = GetParam().device;
  for (const auto& [tokens, inner, max_sms] : kCases) {
    const Layer<formats::Mxfp4> folded(device, RAGTILE_FORMAT_MXFP4, tokens, inner);
    folded.run_with(RAGTILE_FORMAT_FP8_1X128, max_sms);
    expect_close(folded, kFp8Tolerance);
    const Layer<formats::Fp8_1x128> fp8(device, RAGTILE_FORMAT_FP8_1X128, tokens, inner);
    fp8.run_with(RAGTILE_FORMAT_FP8_1X128, max_sms);
    expect_close(fp8, kFp8Tolerance);
  }
}

template <class Format>
void expect_close_per_token(Device device) {
  for (const auto& [tokens, inner, max_sms] : kCases) {
    const Layer<Format> layer(device, Format::kId, tokens, inner);
    layer.run_with(RAGTILE_FORMAT_FP8_PER_TOKEN, max_sms);
    expect_close(layer, 1.5 * kFp8Tolerance);  // the weights are rounded too
  }
}

TEST_P(Moe, TakesFp8ActivationsWithOneScaleForEachToken) {
  expect_close_per_token<formats::Mxfp4>(GetParam().device);
  expect_close_per_token<formats::Nvfp4>(GetParam().device);
  expect_close_per_token<formats::Int4_g32>(GetParam().device);
}

template <class Format>
void expect_close_with_row_scales(Device device, const Case& test, double tolerance) {
  Layer<Format> layer(device, Format::kId, test.tokens, test.inner);
  layer.gate_up.scale_each_row();
  layer.down.scale_each_row();
  layer.run_with({}, test.max_sms);
  expect_close(layer, tolerance);
}

TEST_P(Moe, TakesOneScaleForEachRow) {
  for (const Case& test : kCases) {
    expect_close_with_row_scales<formats::Fp8_1x128>(GetParam().device, test, kFp8Tolerance);
    expect_close_with_row_scales<formats::Nvfp4>(GetParam().device, test, kBf16Tolerance);
  }
}

TEST_P(Moe, KeepsBf16ActivationsForMxfp4UnlessAsked) {
  const auto make = [] {
    return Layer<formats::Mxfp4>(GetParam().device, RAGTILE_FORMAT_MXFP4, 5, 128);
  };
  const auto result_with = [&](ragtile_format activation_format) {
    const auto layer = make();
    layer.run_with(activation_format);
    return layer.hidden.read();
  };
  const auto usual = make();
  usual.run(static_cast<int64_t>(usual.workspace_size()));
  EXPECT_EQ(result_with({}), usual.hidden.read());
  EXPECT_EQ(result_with(RAGTILE_FORMAT_BFLOAT16), usual.hidden.read());
  EXPECT_NE(result_with(RAGTILE_FORMAT_FP8_1X128), usual.hidden.read());
}

// A dense product of few rows streams too. Sums of these small integers are exact.
TEST_P(Moe, HasADenseProductThatIsExact) {
  const Device device = GetParam().device;
  constexpr int64_t kColumns = 72;
  const Weights<formats::Mxfp4> stack(device, RAGTILE_FORMAT_MXFP4, kColumns, kWidth);
  const auto first_of = [&](const Tensor& all) {
    return tensor(all.data, all.dtype, {all.shape[1], all.shape[2]}, device);
  };
  const Quantized weights{RAGTILE_FORMAT_MXFP4, first_of(stack.data.view),
                          first_of(stack.scales.view)};
  for (const int64_t rows : {1, 9, 40}) {
    Buffer x(device, RAGTILE_DTYPE_BFLOAT16, {rows, kWidth});
    const Buffer out(device, RAGTILE_DTYPE_FLOAT32, {rows, kColumns});
    std::mt19937 random(rows);
    const auto values =
        generate(x, [&] { return formats::BFloat16::from(static_cast<float>(random() % 4)); });
    x.write(values);
    gemm({RAGTILE_FORMAT_BFLOAT16, x.view}, weights, out.view);
    std::vector<float> expected(rows * kColumns);
    for (int64_t i = 0; i < rows * kColumns; ++i) {
      for (int64_t k = 0; k < kWidth; ++k)
        expected[i] +=
            values[i / kColumns * kWidth + k].value() * stack.values[i % kColumns * kWidth + k];
    }
    EXPECT_EQ(out.read<float>(), expected) << rows << " rows";
  }
}

// The interface picks the CPU's instruction set itself.
INSTANTIATE_TEST_SUITE_P(, Moe,
                         testing::Values(Backend{"cpu"}, Backend{"cuda", {RAGTILE_DEVICE_CUDA}}),
                         kName);

TEST(MoeWorkspace, GrowsWithTheSlotsAndIsChecked) {
  using Fp8Layer = Layer<formats::Fp8_128x128>;
  const Fp8Layer one({}, RAGTILE_FORMAT_FP8_128X128, 1, 128);
  const Fp8Layer many({}, RAGTILE_FORMAT_FP8_128X128, 1000, 128);
  constexpr size_t kSlotBytes = 4 + (kWidth + 8) + 4 * 128 + (128 + 4);
  EXPECT_LE(one.workspace_size(), kTopK * kSlotBytes + 2048);
  EXPECT_LE(many.workspace_size(), 1000 * kTopK * kSlotBytes + 2048);
  EXPECT_THAT([&] { many.run(4096); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("workspace_bytes is 4096")));
}

// Sizing reads no memory, so it needs no GPU.
TEST(MoeWorkspace, ServesFewerTokensInEveryPlan) {
  constexpr Device kGpu{RAGTILE_DEVICE_CUDA, 0};
  struct Formats {
    ragtile_format weights;
    ragtile_format activations{};
    int64_t scale_stride = 1;  // along K
  };
  const auto size = [&](int64_t tokens, int64_t experts, int64_t h, int64_t inner, Formats used) {
    alignas(16) static char memory;
    const formats::FormatInfo& format = formats::info_of(used.weights);
    const auto weights = [&](int64_t n, int64_t k) {
      Tensor scales = tensor(&memory, format.scale_dtype,
                             {experts, n / format.block_rows, k / format.block_columns}, kGpu);
      scales.strides[2] = used.scale_stride;
      return Quantized{
          format.id,
          tensor(&memory, format.data_dtype, {experts, n, k / format.elements_per_byte}, kGpu),
          scales};
    };
    return moe_workspace_size(tensor(&memory, RAGTILE_DTYPE_BFLOAT16, {tokens, h}, kGpu),
                              weights(2 * inner, h), weights(h, inner),
                              tensor(&memory, RAGTILE_DTYPE_INT32, {tokens, 1}, kGpu),
                              {.activation_format = used.activations});
  };
  for (const Formats used :
       {Formats{RAGTILE_FORMAT_FP8_128X128}, Formats{RAGTILE_FORMAT_MXFP4},
        Formats{RAGTILE_FORMAT_MXFP4, RAGTILE_FORMAT_FP8_1X128}, Formats{RAGTILE_FORMAT_FP8_1X128},
        Formats{RAGTILE_FORMAT_FP8_1X128, {}, 0}}) {
    for (const auto& [experts, h, inner] :
         {std::tuple{16, 4096, 128}, {128, 2048, 2048}, {1024, 128, 128}}) {
      ASSERT_GT(size(0, experts, h, inner, used), 0) << "a null workspace is refused";
      for (int64_t tokens = 1; tokens < 8300; ++tokens) {
        ASSERT_GE(size(tokens, experts, h, inner, used), size(tokens - 1, experts, h, inner, used))
            << tokens << " tokens of " << h << ", format " << used.weights;
      }
    }
  }
}

// Expects both calls to refuse the options, and the layer to leave its output alone.
template <class Format>
void expect_refused(const MoeOptions& options, const char* message) {
  const Layer<Format> layer({}, Format::kId, 1, 128);
  const Buffer workspace({}, RAGTILE_DTYPE_UINT8, {1 << 16});
  const auto before = layer.hidden.read();
  const auto size = [&] {
    moe_workspace_size(layer.hidden.view, layer.gate_up.view, layer.down.view, layer.ids.view,
                       options);
  };
  const auto run = [&] {
    moe(layer.hidden.view, layer.gate_up.view, layer.down.view, layer.ids.view, layer.weights.view,
        layer.hidden.view, workspace.view.data, workspace.size(), options);
  };
  EXPECT_THAT(size, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  EXPECT_THAT(run, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  EXPECT_EQ(layer.hidden.read(), before);
}

TEST(MoeOptions, MustNameActivationsThatSuitTheWeights) {
  expect_refused<formats::Nvfp4>({.activation_format = RAGTILE_FORMAT_FP8_1X128},
                                 "activation_format is 'fp8_1x128', but gate_up has format nvfp4");
  expect_refused<formats::Fp8_1x128>(
      {.activation_format = RAGTILE_FORMAT_BFLOAT16},
      "activation_format is 'bfloat16', but gate_up has format fp8_1x128");
  expect_refused<formats::Mxfp4>({.activation_format = RAGTILE_FORMAT_MXFP8},
                                 "in mxfp4 it must be bfloat16, fp8_1x128 or fp8_per_token");
  expect_refused<formats::Mxfp4>({.activation_format = std::bit_cast<ragtile_format>(15)},
                                 "activation_format is 15");
}

TEST(MoeOptions, MayBeNull) {
  const Layer<formats::Mxfp4> layer({}, RAGTILE_FORMAT_MXFP4, 1, 128);
  size_t bytes = 0;
  EXPECT_EQ(ragtile_moe_workspace_size(&layer.hidden.view, &layer.gate_up.view, &layer.down.view,
                                       &layer.ids.view, nullptr, &bytes),
            RAGTILE_OK);
  EXPECT_EQ(bytes, layer.workspace_size());
}

TEST(MoeWorkspace, MustNotOverlapTheOutput) {
  const Layer<formats::Fp8_128x128> layer({}, RAGTILE_FORMAT_FP8_128X128, 1, 128);
  const Buffer workspace({}, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(layer.workspace_size())});
  const Tensor out = tensor(workspace.view.data, RAGTILE_DTYPE_FLOAT32, {1, kWidth});
  const auto run = [&] {
    moe(layer.hidden.view, layer.gate_up.view, layer.down.view, layer.ids.view, layer.weights.view,
        out, workspace.view.data, workspace.size());
  };
  EXPECT_THAT(run, testing::ThrowsMessage<Error>(testing::HasSubstr("workspace overlaps out")));
}

}  // namespace
}  // namespace ragtile::small
