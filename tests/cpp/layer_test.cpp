// The expert layer through the C++ interface, in a workspace of exactly the size that it asks for.
// Small enough for compute-sanitizer.
#include <gmock/gmock.h>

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
        scales(device,
               Format::kBlockRows > 1 ? RAGTILE_DTYPE_FLOAT32
               : kFp8Scales           ? RAGTILE_DTYPE_FLOAT8_E4M3
                                      : RAGTILE_DTYPE_FLOAT8_E8M0,
               {kExperts, ceil_div(rows, Format::kBlockRows),
                ceil_div(columns, Format::kBlockColumns)}),
        global_scale(device, RAGTILE_DTYPE_FLOAT32, {kExperts}),
        view{format, data.view, scales.view, kFp8Scales ? global_scale.view : Tensor{}} {
    Buffer plain(device, RAGTILE_DTYPE_FLOAT32, {kExperts, rows, columns});
    fill_randomly(plain, 0.2F);
    quantize(plain.view, view, {.find_global_scale = kFp8Scales});
    dequantize(view, plain.view);
    values = plain.read<float>();
  }

  Buffer data;
  Buffer scales;
  Buffer global_scale;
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

template <class Format>
void expect_close(Device device, ragtile_format format, const Case& test) {
  const auto [tokens, inner, sms] = test;
  const Layer<Format> layer(device, format, tokens, inner);
  layer.run(static_cast<int64_t>(layer.workspace_size()), {.max_sms = sms});
  const auto actual = layer.hidden.template read<formats::BFloat16>();
  for (int64_t token = 0; token < tokens; ++token) {
    const std::vector<double> expected = layer.expected(token);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < kWidth; ++i) {
      error = std::hypot(error, actual[token * kWidth + i].value() - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    ASSERT_LE(error, (Format::kBlockRows > 1 ? 0.1 : 0.01) * norm)
        << "format " << format << ", token " << token;
  }
}

using Moe = OnBackend;

TEST_P(Moe, IsCloseToFloat64) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
  const Device device = GetParam().device;
  // On a GPU the first four stream the weights. The rest gather, scatter, or gate separately.
  for (const Case test :
       {Case{1, 96, 0}, Case{2, 288, 1}, Case{5, 128, 0}, Case{12, 288, 2}, Case{300, 256, 2},
        Case{40, 128, 1}, Case{100, 1408, 3}, Case{100, 96, 0}}) {
    expect_close<formats::Fp8_128x128>(device, RAGTILE_FORMAT_FP8_128X128, test);
    expect_close<formats::Mxfp8>(device, RAGTILE_FORMAT_MXFP8, test);
    expect_close<formats::Mxfp4>(device, RAGTILE_FORMAT_MXFP4, test);
    expect_close<formats::Nvfp4>(device, RAGTILE_FORMAT_NVFP4, test);
  }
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
  const auto size = [&](int64_t tokens, int64_t experts, int64_t h, int64_t inner, bool fp8) {
    alignas(16) static char memory;
    const auto weights = [&](int64_t n, int64_t k) {
      return fp8 ? Quantized{RAGTILE_FORMAT_FP8_128X128,
                             tensor(&memory, RAGTILE_DTYPE_FLOAT8_E4M3, {experts, n, k}, kGpu),
                             tensor(&memory, RAGTILE_DTYPE_FLOAT32, {experts, n / 128, k / 128},
                                    kGpu)}
                 : Quantized{
                       RAGTILE_FORMAT_MXFP4,
                       tensor(&memory, RAGTILE_DTYPE_UINT8, {experts, n, k / 2}, kGpu),
                       tensor(&memory, RAGTILE_DTYPE_FLOAT8_E8M0, {experts, n, k / 32}, kGpu)};
    };
    return moe_workspace_size(tensor(&memory, RAGTILE_DTYPE_BFLOAT16, {tokens, h}, kGpu),
                              weights(2 * inner, h), weights(h, inner),
                              tensor(&memory, RAGTILE_DTYPE_INT32, {tokens, 1}, kGpu));
  };
  for (const bool fp8 : {true, false}) {
    for (const auto& [experts, h, inner] :
         {std::tuple{16, 4096, 128}, {128, 2048, 2048}, {1024, 128, 128}}) {
      ASSERT_GT(size(0, experts, h, inner, fp8), 0) << "a null workspace is refused";
      for (int64_t tokens = 1; tokens < 8300; ++tokens) {
        ASSERT_GE(size(tokens, experts, h, inner, fp8), size(tokens - 1, experts, h, inner, fp8))
            << tokens << " tokens of " << h;
      }
    }
  }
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
