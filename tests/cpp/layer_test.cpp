// The expert layer through the C++ interface, in a workspace of exactly the size that it asks for.
// Small enough for compute-sanitizer.
#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "backends.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

constexpr int64_t kExperts = 3;
constexpr int64_t kTopK = 2;
constexpr int64_t kWidth = 160;

std::vector<float> fill_randomly(Buffer& buffer, float size) {
  std::mt19937 random(buffer.size());
  std::uniform_real_distribution<float> uniform(-size, size);
  const auto values = generate(buffer, [&] { return uniform(random); });
  buffer.write(values);
  return values;
}

template <class Format>
struct Weights {
  static constexpr bool kFp8Scales = std::is_same_v<Format, formats::Nvfp4>;
  static constexpr int kPerByte = Format::Element::kPerByte;

  Weights(Device device, ragtile_format format, int64_t rows, int64_t columns)
      : data(device, kPerByte == 2 ? RAGTILE_DTYPE_UINT8 : RAGTILE_DTYPE_FLOAT8_E4M3,
             {kExperts, rows, columns / kPerByte}),
        scales(device, Format::Scale::kDtype,
               {kExperts, ceil_div(rows, Format::kBlockRows),
                ceil_div(columns, Format::kBlockColumns)}),
        global_scale(device, RAGTILE_DTYPE_FLOAT32, {kExperts}),
        row_scales(device, RAGTILE_DTYPE_FLOAT32, {kExperts, rows, 1}),
        view{format, data.view, scales.view, kFp8Scales ? global_scale.view : Tensor{}} {
    Buffer plain(device, RAGTILE_DTYPE_FLOAT32, {kExperts, rows, columns});
    fill_randomly(plain, 0.2F);
    quantize(plain.view, view, {.find_global_scale = kFp8Scales});
    dequantize(view, plain.view);
    values = plain.read<float>();
  }

  // Replaces NVFP4's global scales, or the scales of FP8_1X128, by one for each row.
  void scale_each_row() {
    std::vector<float> each = fill_randomly(row_scales, 0.5F);
    const size_t columns = values.size() / each.size();
    if constexpr (kFp8Scales) {
      const auto globals = global_scale.read<float>();
      for (size_t i = 0; i < values.size(); ++i) values[i] *= 1 + each[i / columns];
      for (size_t i = 0; i < each.size(); ++i)
        each[i] = (1 + each[i]) * globals[i * kExperts / each.size()];
      view.global_scale = row_scales.view;
    } else {
      const auto codes = data.read<formats::E4M3>();
      for (float& scale : each) scale = (1 + scale) / 2048;
      for (size_t i = 0; i < values.size(); ++i) values[i] = codes[i].value() * each[i / columns];
      view.scales = row_scales.view;
      view.scales.shape[2] = scales.view.shape[2];
      view.scales.strides[2] = 0;
    }
    row_scales.write(each);
  }

  Buffer data;
  Buffer scales;
  Buffer global_scale;
  Buffer row_scales;
  Quantized view;
  std::vector<float> values;
};

std::vector<double> times(const float* matrix, int64_t rows, const std::vector<double>& x) {
  std::vector<double> y(rows);
  for (double& sum : y) {
    for (const double value : x) sum += value * *matrix++;
  }
  return y;
}

template <class Format>
struct Layer {
  Layer(Device device, ragtile_format format, int64_t tokens, int64_t inner)
      : hidden(device, RAGTILE_DTYPE_BFLOAT16, {tokens, kWidth}),
        gate_up(device, format, 2 * inner, kWidth),
        down(device, format, kWidth, inner),
        ids(device, RAGTILE_DTYPE_INT64, {tokens, kTopK}),
        weights(device, RAGTILE_DTYPE_FLOAT32, {tokens, kTopK}),
        inputs(hidden.size()) {
    std::mt19937 random(8);
    std::uniform_real_distribution<float> uniform(-1, 1);
    const auto rounded = generate(hidden, [&] { return formats::BFloat16::from(uniform(random)); });
    hidden.write(rounded);
    std::ranges::transform(rounded, inputs.begin(), [](auto number) { return number.value(); });
    ids.write(generate(ids, [&] { return static_cast<int64_t>(random() % (kExperts + 1)); }));
    fill_randomly(weights, 1);
  }

  [[nodiscard]] size_t workspace_size() const {
    return moe_workspace_size(hidden.view, gate_up.view, down.view, ids.view);
  }

  // In place, which the interface allows.
  void run(int64_t bytes, const MoeOptions& options = {}) const {
    const Buffer workspace(hidden.view.device, RAGTILE_DTYPE_UINT8, {bytes});
    moe(hidden.view, gate_up.view, down.view, ids.view, weights.view, hidden.view,
        workspace.view.data, bytes, options);
    std::ignore = hidden.read();  // waits, so that the workspace outlives the work
  }

  void run_with(ragtile_format activation_format, int max_sms = 0) const {
    const MoeExOptions options{sizeof options, {.max_sms = max_sms}, activation_format};
    const size_t bytes =
        moe_ex_workspace_size(hidden.view, gate_up.view, down.view, ids.view, options);
    const Buffer workspace(hidden.view.device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)});
    moe_ex(hidden.view, gate_up.view, down.view, ids.view, weights.view, hidden.view,
           workspace.view.data, bytes, options);
    std::ignore = hidden.read();
  }

  [[nodiscard]] std::vector<double> expected(int64_t token) const {
    const int64_t inner = gate_up.view.data.shape[1] / 2;
    const std::vector<double> x(&inputs[token * kWidth], &inputs[token * kWidth] + kWidth);
    std::vector<double> sums(kWidth);
    for (int64_t slot = token * kTopK; slot < (token + 1) * kTopK; ++slot) {
      const int64_t expert = ids.read<int64_t>()[slot];
      if (expert == kExperts) continue;
      auto both = times(&gate_up.values[expert * 2 * inner * kWidth], 2 * inner, x);
      for (int64_t i = 0; i < inner; ++i) both[i] *= both[inner + i] / (1 + std::exp(-both[i]));
      both.resize(inner);
      const auto y = times(&down.values[expert * inner * kWidth], kWidth, both);
      const float weight = weights.read<float>()[slot];
      for (int64_t i = 0; i < kWidth; ++i) sums[i] += weight * y[i];
    }
    return sums;
  }

  Buffer hidden;
  Weights<Format> gate_up;
  Weights<Format> down;
  Buffer ids;
  Buffer weights;
  std::vector<float> inputs;
};

struct Case {
  int64_t tokens;
  int64_t inner;
  int max_sms;
};

// On a GPU the first four stream the weights. The rest gather, scatter, or gate separately.
constexpr std::array kCases{Case{1, 96, 0},     Case{2, 288, 1},   Case{5, 128, 0},
                            Case{12, 288, 2},   Case{300, 256, 2}, Case{40, 128, 1},
                            Case{100, 1408, 3}, Case{100, 96, 0}};

constexpr double kFp8Tolerance = 0.1;
constexpr double kBf16Tolerance = 0.01;

// `layer` has run.
template <class Format>
void expect_close(const Layer<Format>& layer, double tolerance) {
  const int64_t tokens = layer.hidden.view.shape[0];
  const auto actual = layer.hidden.template read<formats::BFloat16>();
  for (int64_t token = 0; token < tokens; ++token) {
    const std::vector<double> expected = layer.expected(token);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < kWidth; ++i) {
      error = std::hypot(error, actual[token * kWidth + i].value() - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    ASSERT_LE(error, tolerance * norm)
        << "format " << layer.down.view.format << ", token " << token << " of " << tokens << ", I "
        << layer.down.view.data.shape[2] * Format::Element::kPerByte;
  }
}

template <class Format>
void expect_close(Device device, ragtile_format format, const Case& test) {
  const Layer<Format> layer(device, format, test.tokens, test.inner);
  layer.run(static_cast<int64_t>(layer.workspace_size()), {.max_sms = test.max_sms});
  expect_close(layer, Format::kBlockRows > 1 ? kFp8Tolerance : kBf16Tolerance);
}

using Moe = OnBackend;

TEST_P(Moe, IsCloseToFloat64) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
  const Device device = GetParam().device;
  for (const Case& test : kCases) {
    expect_close<formats::Fp8_128x128>(device, RAGTILE_FORMAT_FP8_128X128, test);
    expect_close<formats::Mxfp8>(device, RAGTILE_FORMAT_MXFP8, test);
    expect_close<formats::Mxfp4>(device, RAGTILE_FORMAT_MXFP4, test);
    expect_close<formats::Nvfp4>(device, RAGTILE_FORMAT_NVFP4, test);
  }
}

TEST_P(Moe, TakesFp8ActivationsForWeightsWithBlocksInEachRow) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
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
void expect_close_with_row_scales(Device device, const Case& test, double tolerance) {
  Layer<Format> layer(device, formats::kIdOf<Format>, test.tokens, test.inner);
  layer.gate_up.scale_each_row();
  layer.down.scale_each_row();
  layer.run_with({}, test.max_sms);
  expect_close(layer, tolerance);
}

TEST_P(Moe, TakesOneScaleForEachRow) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const Case& test : kCases) {
    expect_close_with_row_scales<formats::Fp8_1x128>(GetParam().device, test, kFp8Tolerance);
    expect_close_with_row_scales<formats::Nvfp4>(GetParam().device, test, kBf16Tolerance);
  }
}

TEST_P(Moe, KeepsBf16ActivationsForMxfp4UnlessAsked) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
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
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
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
    return moe_ex_workspace_size(tensor(&memory, RAGTILE_DTYPE_BFLOAT16, {tokens, h}, kGpu),
                                 weights(2 * inner, h), weights(h, inner),
                                 tensor(&memory, RAGTILE_DTYPE_INT32, {tokens, 1}, kGpu),
                                 {sizeof(MoeExOptions), {}, used.activations});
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
void expect_refused(const MoeExOptions& options, const char* message) {
  const Layer<Format> layer({}, formats::kIdOf<Format>, 1, 128);
  const Buffer workspace({}, RAGTILE_DTYPE_UINT8, {1 << 16});
  const auto before = layer.hidden.read();
  const auto size = [&] {
    moe_ex_workspace_size(layer.hidden.view, layer.gate_up.view, layer.down.view, layer.ids.view,
                          options);
  };
  const auto run = [&] {
    moe_ex(layer.hidden.view, layer.gate_up.view, layer.down.view, layer.ids.view,
           layer.weights.view, layer.hidden.view, workspace.view.data, workspace.size(), options);
  };
  EXPECT_THAT(size, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  EXPECT_THAT(run, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  EXPECT_EQ(layer.hidden.read(), before);
}

TEST(MoeExOptions, MustStateTheirSize) {
  expect_refused<formats::Mxfp4>({},
                                 "options.size is 0; it must be sizeof(ragtile_moe_ex_options)");
  expect_refused<formats::Mxfp4>({sizeof(MoeOptions)}, "options.size is");
  expect_refused<formats::Mxfp4>({sizeof(MoeExOptions) + 8}, "options.size is");
}

TEST(MoeExOptions, MustNameActivationsThatSuitTheWeights) {
  constexpr size_t kSize = sizeof(MoeExOptions);
  expect_refused<formats::Nvfp4>(
      {kSize, {}, RAGTILE_FORMAT_FP8_1X128},
      "activation_format is fp8_1x128; with gate_up in nvfp4 it must be bfloat16");
  expect_refused<formats::Fp8_1x128>(
      {kSize, {}, RAGTILE_FORMAT_BFLOAT16},
      "activation_format is bfloat16; with gate_up in fp8_1x128 it must be fp8_1x128");
  expect_refused<formats::Mxfp4>({kSize, {}, RAGTILE_FORMAT_MXFP8}, "activation_format is mxfp8");
  expect_refused<formats::Mxfp4>({kSize, {}, std::bit_cast<ragtile_format>(7)},
                                 "activation_format is 7");
}

TEST(MoeExOptions, MayBeNull) {
  const Layer<formats::Mxfp4> layer({}, RAGTILE_FORMAT_MXFP4, 1, 128);
  size_t bytes = 0;
  EXPECT_EQ(ragtile_moe_ex_workspace_size(&layer.hidden.view, &layer.gate_up.view, &layer.down.view,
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
}  // namespace ragtile
