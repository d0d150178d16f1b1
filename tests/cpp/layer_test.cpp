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
      : hidden(device, RAGTILE_DTYPE_FLOAT32, {tokens, kWidth}),
        gate_up(device, format, 2 * inner, kWidth),
        down(device, format, kWidth, inner),
        ids(device, RAGTILE_DTYPE_INT64, {tokens, kTopK}),
        weights(device, RAGTILE_DTYPE_FLOAT32, {tokens, kTopK}),
        inputs(fill_randomly(hidden, 1)) {
    std::mt19937 random(8);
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
  const auto actual = layer.hidden.template read<float>();
  for (int64_t token = 0; token < tokens; ++token) {
    const std::vector<double> expected = layer.expected(token);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < kWidth; ++i) {
      error = std::hypot(error, actual[token * kWidth + i] - expected[i]);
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
  for (const Case test : {Case{300, 256, 2}, Case{40, 128, 1}, Case{100, 96, 0}}) {
    expect_close<formats::Fp8_128x128>(device, RAGTILE_FORMAT_FP8_128X128, test);
    expect_close<formats::Mxfp8>(device, RAGTILE_FORMAT_MXFP8, test);
    expect_close<formats::Mxfp4>(device, RAGTILE_FORMAT_MXFP4, test);
    expect_close<formats::Nvfp4>(device, RAGTILE_FORMAT_NVFP4, test);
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
