// Dense layers, routers and shared experts, through the C++ interface.
#include <numeric>

#include "small_layer.hpp"

namespace ragtile::small {
namespace {

using formats::BFloat16;
using Dense = OnBackend;

// On a GPU these reach the fused norm, the split kernel, the single-wave kernel and the routers.
constexpr std::array<int64_t, 5> kTokenCounts{1, 5, 16, 70, 300};

std::vector<double> fill_bfloat16(Buffer& buffer) {
  std::mt19937 random(buffer.size());
  std::uniform_real_distribution<float> uniform(-1, 1);
  const auto rounded = generate(buffer, [&] { return BFloat16::from(uniform(random)); });
  buffer.write(rounded);
  std::vector<double> values(rounded.size());
  std::ranges::transform(rounded, values.begin(), &BFloat16::value);
  return values;
}

// Rows that are their own residual, and a norm for them.
struct NormedRows {
  NormedRows(Device device, int64_t tokens)
      : x(device, RAGTILE_DTYPE_BFLOAT16, {tokens, kWidth}),
        sum(device, RAGTILE_DTYPE_BFLOAT16, {tokens, kWidth}),
        gain(device, RAGTILE_DTYPE_BFLOAT16, {kWidth}),
        values(fill_bfloat16(x)),
        gains(fill_bfloat16(gain)) {}

  [[nodiscard]] ragtile_norm norm() const { return {gain.view, 0, x.view, sum.view}; }

  [[nodiscard]] std::vector<double> normalized(int64_t token) const {
    std::vector<double> row(&values[token * kWidth], &values[token * kWidth] + kWidth);
    const double rms =
        std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / kWidth);
    for (int64_t i = 0; i < kWidth; ++i) row[i] *= gains[i] / rms;
    return row;
  }

  Buffer x;
  Buffer sum;
  Buffer gain;
  std::vector<double> values;
  std::vector<double> gains;
};

Quantized first_matrix(Quantized stack) {
  for (Tensor* part : {&stack.data, &stack.scales})
    *part = tensor(part->data, part->dtype, {part->shape[1], part->shape[2]}, part->device);
  return stack;
}

Buffer workspace_of(Device device, size_t bytes) {
  return {device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)}};
}

template <class Format>
void expect_norm_linear(Device device, double tolerance) {
  constexpr int64_t kColumns = 200;
  const Weights<Format> stack(device, Format::kId, kColumns, kWidth);
  const Quantized weight = first_matrix(stack.view);
  for (const int64_t tokens : kTokenCounts) {
    const NormedRows rows(device, tokens);
    const Buffer out(device, RAGTILE_DTYPE_FLOAT32, {tokens, kColumns});
    const LinearOptions options{.norm = rows.norm()};
    const size_t bytes = linear_workspace_size(rows.x.view, weight, options);
    const Buffer workspace = workspace_of(device, bytes);
    linear(rows.x.view, weight, out.view, workspace.view.data, bytes, options);

    const auto actual = out.read<float>();
    const auto sums = rows.sum.read<BFloat16>();
    for (size_t i = 0; i < sums.size(); ++i) ASSERT_EQ(sums[i].value(), 2 * rows.values[i]);
    for (int64_t token = 0; token < tokens; ++token) {
      const auto expected = times(stack.values.data(), kColumns, rows.normalized(token));
      ASSERT_LE(relative_error(expected, [&](size_t i) { return actual[token * kColumns + i]; }),
                tolerance)
          << "token " << token << " of " << tokens;
    }
  }
}

TEST_P(Dense, MultipliesNormalizedRows) {
  expect_norm_linear<formats::Fp8_128x128>(GetParam().device, kFp8Tolerance);
  expect_norm_linear<formats::Mxfp4>(GetParam().device, kBf16Tolerance);
}

void expect_norm_route(Device device, int64_t experts, int64_t tokens) {
  const NormedRows rows(device, tokens);
  Buffer gate(device, RAGTILE_DTYPE_BFLOAT16, {experts, kWidth});
  const std::vector<double> gates = fill_bfloat16(gate);
  const Buffer normalized(device, RAGTILE_DTYPE_BFLOAT16, {tokens, kWidth});
  const Buffer weights(device, RAGTILE_DTYPE_FLOAT32, {tokens, kTopK});
  const Buffer ids(device, RAGTILE_DTYPE_INT32, {tokens, kTopK});
  const RouteOptions options{.norm = rows.norm(),
                             .normalized = {RAGTILE_FORMAT_BFLOAT16, normalized.view}};
  const size_t bytes = route_workspace_size(rows.x.view, gate.view, options);
  const Buffer workspace = workspace_of(device, bytes);
  route(rows.x.view, gate.view, weights.view, ids.view, workspace.view.data, bytes, options);

  const auto chosen = ids.read<int32_t>();
  const auto shares = weights.read<float>();
  const auto results = normalized.read<BFloat16>();
  for (int64_t token = 0; token < tokens; ++token) {
    const auto result = [&](size_t i) { return results[token * kWidth + i].value(); };
    ASSERT_LE(relative_error(rows.normalized(token), result), kBf16Tolerance);
    std::vector<double> logits(experts);
    for (int64_t i = 0; i < experts * kWidth; ++i)
      logits[i / kWidth] += gates[i] * result(i % kWidth);
    const double first = logits.at(chosen[token * kTopK]);
    const double second = logits.at(chosen[token * kTopK + 1]);
    std::ranges::sort(logits, std::greater{});
    ASSERT_NEAR(first, logits[0], 1e-4);
    ASSERT_NEAR(second, logits[1], 1e-4);
    ASSERT_NEAR(shares[token * kTopK], 1 / (1 + std::exp(second - first)), 1e-4);
  }
}

TEST_P(Dense, RoutesNormalizedRows) {
  for (const int64_t experts : {5, 100, 300}) {
    for (const int64_t tokens : kTokenCounts) {
      SCOPED_TRACE(testing::Message() << experts << " experts, " << tokens << " tokens");
      expect_norm_route(GetParam().device, experts, tokens);
    }
  }
}

// The second slot of one layer is the shared expert of the other.
TEST_P(Dense, AddsASharedExpertAsOneThatEveryTokenChose) {
  for (const auto& [tokens, inner, max_sms] : kCases) {
    using Fp8Layer = Layer<formats::Fp8_128x128>;
    Fp8Layer routed(GetParam().device, RAGTILE_FORMAT_FP8_128X128, tokens, inner);
    Fp8Layer shared(GetParam().device, RAGTILE_FORMAT_FP8_128X128, tokens, inner);
    auto ids = routed.ids.read<int64_t>();
    auto weights = routed.weights.read<float>();
    for (int64_t token = 0; token < tokens; ++token) ids[token * kTopK + 1] = kExperts;
    shared.ids.write(ids);
    for (int64_t token = 0; token < tokens; ++token) {
      ids[token * kTopK + 1] = 0;
      weights[token * kTopK + 1] = 1;
    }
    routed.ids.write(ids);
    routed.weights.write(weights);
    routed.run_with({}, max_sms);
    shared.run_with({.max_sms = max_sms,
                     .shared_gate_up = first_matrix(shared.gate_up.view),
                     .shared_down = first_matrix(shared.down.view)},
                    shared.hidden.view);
    EXPECT_EQ(shared.hidden.read(), routed.hidden.read()) << tokens << " tokens, I " << inner;
  }
}

INSTANTIATE_TEST_SUITE_P(, Dense,
                         testing::Values(Backend{"cpu"}, Backend{"cuda", {RAGTILE_DEVICE_CUDA}}),
                         kName);

}  // namespace
}  // namespace ragtile::small
