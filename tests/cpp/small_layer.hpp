// A random expert layer that is small enough for compute-sanitizer, and its result in float64.
#pragma once

#include <random>

#include "backends.hpp"
#include "formats/table.hpp"

namespace ragtile::small {

constexpr int64_t kExperts = 3;
constexpr int64_t kTopK = 2;
constexpr int64_t kWidth = 160;

inline std::vector<float> fill_randomly(Buffer& buffer, float size) {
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

inline std::vector<double> times(const float* matrix, int64_t rows, const std::vector<double>& x) {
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

  // For blocks of one row. The expected activation is then ReLU^2.
  void drop_up_rows() {
    gate_up.view.data.shape[1] /= 2;
    gate_up.view.scales.shape[1] /= 2;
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
    run_with(MoeOptions{.max_sms = max_sms, .activation_format = activation_format}, hidden.view);
  }

  // The result replaces `hidden`.
  void run_with(const MoeOptions& options, const Tensor& input) const {
    const size_t bytes = moe_workspace_size(input, gate_up.view, down.view, ids.view, options);
    const Buffer workspace(hidden.view.device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)});
    moe(input, gate_up.view, down.view, ids.view, weights.view, hidden.view, workspace.view.data,
        bytes, options);
    std::ignore = hidden.read();
  }

  [[nodiscard]] std::vector<double> expected(int64_t token) const {
    const int64_t inner = gate_up.data.view.shape[1] / 2;
    const bool has_up_rows = gate_up.view.data.shape[1] > inner;
    const std::vector<double> x(&inputs[token * kWidth], &inputs[token * kWidth] + kWidth);
    std::vector<double> sums(kWidth);
    for (int64_t slot = token * kTopK; slot < (token + 1) * kTopK; ++slot) {
      const int64_t expert = ids.read<int64_t>()[slot];
      if (expert == kExperts) continue;
      auto both = times(&gate_up.values[expert * 2 * inner * kWidth], 2 * inner, x);
      for (int64_t i = 0; i < inner; ++i) {
        both[i] *=
            has_up_rows ? both[inner + i] / (1 + std::exp(-both[i])) : std::max(both[i], 0.0);
      }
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
inline constexpr std::array kCases{Case{1, 96, 0},     Case{2, 288, 1},   Case{5, 128, 0},
                                   Case{12, 288, 2},   Case{300, 256, 2}, Case{40, 128, 1},
                                   Case{100, 1408, 3}, Case{100, 96, 0}};

constexpr double kFp8Tolerance = 0.1;
constexpr double kBf16Tolerance = 0.01;

double relative_error(const std::vector<double>& expected, auto actual_at) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error = std::hypot(error, actual_at(i) - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  return error == 0 ? 0 : error / norm;
}

// `layer` has run.
template <class Format>
void expect_close(const Layer<Format>& layer, double tolerance) {
  const int64_t tokens = layer.hidden.view.shape[0];
  const auto actual = layer.hidden.template read<formats::BFloat16>();
  for (int64_t token = 0; token < tokens; ++token) {
    const auto actual_at = [&](size_t i) { return actual[token * kWidth + i].value(); };
    ASSERT_LE(relative_error(layer.expected(token), actual_at), tolerance)
        << "format " << layer.down.view.format << ", token " << token << " of " << tokens << ", I "
        << layer.down.view.data.shape[2] * Format::Element::kPerByte;
  }
}

}  // namespace ragtile::small
