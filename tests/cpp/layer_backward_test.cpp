// The expert layer's backward pass through the C++ interface, beside its derivatives in float64.
#include <gmock/gmock.h>

#include <cmath>

#include "api/internal.hpp"
#include "small_layer.hpp"

namespace ragtile::small {
namespace {

using Values = std::vector<double>;

// A gradient has the rounding of both passes. The Python tests use a reference that rounds too.
constexpr double kGradientTolerance = 2 * kFp8Tolerance;

// Weights as the gradient of their input needs them.
struct Transposed {
  Transposed(const Quantized& weights, int64_t rows, int64_t columns)
      : data(weights.data.device, RAGTILE_DTYPE_FLOAT8_E4M3, {kExperts, columns, rows}),
        scales(weights.data.device, RAGTILE_DTYPE_FLOAT32,
               {kExperts, ceil_div(columns, 128), ceil_div(rows, 128)}),
        view{RAGTILE_FORMAT_FP8_128X128, data.view, scales.view} {
    requantize_transposed(weights, view);
  }

  Buffer data;
  Buffer scales;
  Quantized view;
};

struct ExactGradients {
  Values hidden, weights, gate_up, down, gate_up_bias, down_bias;
};

// For y = matrix x: adds to the matrix's and its bias's gradients, and returns that of x.
Values through_projection(const float* matrix, const Values& x, const Values& dy, double* d_matrix,
                          double* d_bias) {
  Values dx(x.size());
  for (const double each : dy) {
    *d_bias++ += each;
    for (size_t i = 0; i < x.size(); ++i) {
      *d_matrix++ += each * x[i];
      dx[i] += each * *matrix++;
    }
  }
  return dx;
}

// A layer that has run its forward pass, with room for every gradient.
template <class Format>
struct Step {
  Step(Device device, const Case& test)
      : inner(test.inner),
        layer(device, Format::kId, test.tokens, inner),
        gate_up(layer.gate_up.view, 2 * inner, kWidth),
        down(layer.down.view, kWidth, inner),
        down_bias(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kWidth}),
        routing(device, RAGTILE_DTYPE_INT32, {kExperts + 2 * test.tokens * kTopK}),
        preactivations(device, RAGTILE_DTYPE_BFLOAT16, {test.tokens * kTopK, 2 * inner}),
        dy(device, RAGTILE_DTYPE_FLOAT32, {test.tokens, kWidth}),
        d_hidden(device, RAGTILE_DTYPE_FLOAT32, {test.tokens, kWidth}),
        d_weights(device, RAGTILE_DTYPE_FLOAT32, {test.tokens, kTopK}),
        d_gate_up(device, RAGTILE_DTYPE_FLOAT32, {kExperts, 2 * inner, kWidth}),
        d_down(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kWidth, inner}),
        d_gate_up_bias(device, RAGTILE_DTYPE_FLOAT32, {kExperts, 2 * inner}),
        d_down_bias(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kWidth}),
        options{.down_bias = down_bias.view,
                .max_sms = test.max_sms,
                .routing = routing.view,
                .preactivations = preactivations.view},
        gradients{d_hidden.view, d_weights.view,      d_gate_up.view,
                  d_down.view,   d_gate_up_bias.view, d_down_bias.view} {
    fill_randomly(down_bias, 1);
    fill_randomly(dy, 1);
    run_forward();
  }

  void run_forward() {
    const auto input = layer.hidden.read();
    layer.run_with(options, layer.hidden.view);
    layer.hidden.write(input);
  }

  [[nodiscard]] size_t workspace_size() const {
    return moe_backward_workspace_size(dy.view, &layer.hidden.view, &gate_up.view, &down.view,
                                       layer.weights.view, gradients, options);
  }

  void run_backward(size_t bytes) const {
    const Buffer workspace(dy.view.device, RAGTILE_DTYPE_UINT8, {static_cast<int64_t>(bytes)});
    moe_backward(dy.view, &layer.hidden.view, &gate_up.view, &down.view, layer.weights.view,
                 gradients, workspace.view.data, bytes, options);
    std::ignore = d_hidden.read();  // waits, so that the workspace outlives the work
  }

  [[nodiscard]] ExactGradients exact() const {
    ExactGradients d{Values(d_hidden.size()),       Values(d_weights.size()),
                     Values(d_gate_up.size()),      Values(d_down.size()),
                     Values(d_gate_up_bias.size()), Values(d_down_bias.size())};
    const auto ids = layer.ids.template read<int64_t>();
    const auto weights = layer.weights.template read<float>();
    const auto biases = down_bias.read<float>();
    const auto dys = dy.read<float>();
    for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
      const int64_t expert = ids[slot];
      if (expert == kExperts) continue;
      const int64_t token = slot / kTopK * kWidth;
      const int64_t first = expert * inner * kWidth;
      const Values x(&layer.inputs[token], &layer.inputs[token] + kWidth);
      Values both = times(&layer.gate_up.values[2 * first], 2 * inner, x);
      const auto sigmoid = [&](int64_t i) { return 1 / (1 + std::exp(-both[i])); };
      Values activations(inner);
      for (int64_t i = 0; i < inner; ++i) activations[i] = both[i] * sigmoid(i) * both[inner + i];
      Values y = times(&layer.down.values[first], kWidth, activations);

      for (int64_t i = 0; i < kWidth; ++i) {  // y becomes its gradient
        d.weights[slot] += dys[token + i] * (y[i] + biases[expert * kWidth + i]);
        y[i] = dys[token + i] * weights[slot];
      }
      activations = through_projection(&layer.down.values[first], activations, y, &d.down[first],
                                       &d.down_bias[expert * kWidth]);
      for (int64_t i = 0; i < inner; ++i) {
        const double gate = both[i];
        const double s = sigmoid(i);
        both[i] = activations[i] * both[inner + i] * s * (1 + gate * (1 - s));
        both[inner + i] = activations[i] * gate * s;
      }
      const Values dx =
          through_projection(&layer.gate_up.values[2 * first], x, both, &d.gate_up[2 * first],
                             &d.gate_up_bias[expert * 2 * inner]);
      for (int64_t i = 0; i < kWidth; ++i) d.hidden[token + i] += dx[i];
    }
    return d;
  }

  int64_t inner;
  Layer<Format> layer;
  Transposed gate_up, down;
  Buffer down_bias, routing, preactivations, dy;
  Buffer d_hidden, d_weights, d_gate_up, d_down, d_gate_up_bias, d_down_bias;
  MoeOptions options;
  MoeGradients gradients;
};

// Compares each of `parts` equal parts, so that one which should be zeros must be.
void expect_parts_close(const Buffer& gradient, const Values& expected, int64_t parts) {
  const auto actual = gradient.read<float>();
  const int64_t size = std::ssize(expected) / parts;
  for (int64_t part = 0; part < parts; ++part) {
    double error = 0;
    double norm = 0;
    for (int64_t i = part * size; i < (part + 1) * size; ++i) {
      error = std::hypot(error, actual[i] - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    ASSERT_LE(error, kGradientTolerance * norm) << "part " << part << " of " << parts;
  }
}

template <class Format>
void expect_close_gradients(Device device, const Case& test) {
  SCOPED_TRACE(testing::Message() << formats::name_of(Format::kId) << ", " << test.tokens
                                  << " tokens, I " << test.inner);
  const Step<Format> step(device, test);
  step.run_backward(step.workspace_size());
  const ExactGradients exact = step.exact();
  expect_parts_close(step.d_hidden, exact.hidden, test.tokens);
  expect_parts_close(step.d_weights, exact.weights, 1);
  expect_parts_close(step.d_gate_up, exact.gate_up, kExperts);
  expect_parts_close(step.d_down, exact.down, kExperts);
  expect_parts_close(step.d_gate_up_bias, exact.gate_up_bias, kExperts);
  expect_parts_close(step.d_down_bias, exact.down_bias, kExperts);
}

// Random factors for a stack [kExperts, rows, columns], with room for their gradients.
struct Factors {
  static constexpr int64_t kRank = 19;

  Factors(Device device, int64_t rows, int64_t columns)
      : rows(rows),
        columns(columns),
        a(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kRank, columns}),
        b(device, RAGTILE_DTYPE_FLOAT32, {kExperts, rows, kRank}),
        d_a(device, RAGTILE_DTYPE_FLOAT32, {kExperts, kRank, columns}),
        d_b(device, RAGTILE_DTYPE_FLOAT32, {kExperts, rows, kRank}),
        of_a(fill_randomly(a, 0.3F)),
        of_b(fill_randomly(b, 0.3F)) {}

  // Calls `visit` with the indices in the stack, in a and in b of each term of b a.
  void for_each_term(auto visit) const {
    for (int64_t i = 0; i < kExperts * rows * columns; ++i) {
      for (int64_t rank = 0; rank < kRank; ++rank)
        visit(i, (i / (rows * columns) * kRank + rank) * columns + i % columns,
              i / columns * kRank + rank);
    }
  }

  void add_to(std::vector<float>& stack) const {
    for_each_term(
        [&](int64_t i, int64_t in_a, int64_t in_b) { stack[i] += of_b[in_b] * of_a[in_a]; });
  }

  void expect_close_gradients(const Values& d_stack) const {
    Values exact_a(of_a.size());
    Values exact_b(of_b.size());
    for_each_term([&](int64_t i, int64_t in_a, int64_t in_b) {
      exact_a[in_a] += d_stack[i] * of_b[in_b];
      exact_b[in_b] += d_stack[i] * of_a[in_a];
    });
    expect_parts_close(d_a, exact_a, kExperts);
    expect_parts_close(d_b, exact_b, kExperts);
  }

  int64_t rows, columns;
  Buffer a, b, d_a, d_b;
  std::vector<float> of_a, of_b;
};

template <class Format>
void expect_close_with_adapters(Device device, const Case& test) {
  Step<Format> step(device, test);
  // Opposite weights of an expert that a token names twice would leave nothing but the error.
  auto weights = step.layer.weights.template read<float>();
  for (float& weight : weights) weight = std::abs(weight);
  step.layer.weights.write(weights);
  const Factors first(device, 2 * test.inner, kWidth);
  const Factors second(device, kWidth, test.inner);
  first.add_to(step.layer.gate_up.values);
  second.add_to(step.layer.down.values);
  step.options.gate_up_adapter = {first.a.view, first.b.view};
  step.options.down_adapter = {second.a.view, second.b.view};
  step.gradients = {.hidden = step.d_hidden.view,
                    .topk_weights = step.d_weights.view,
                    .gate_up_adapter = {first.d_a.view, first.d_b.view},
                    .down_adapter = {second.d_a.view, second.d_b.view}};
  step.run_forward();
  step.run_backward(step.workspace_size());
  const ExactGradients exact = step.exact();
  expect_parts_close(step.d_hidden, exact.hidden, test.tokens);
  expect_parts_close(step.d_weights, exact.weights, 1);
  first.expect_close_gradients(exact.gate_up);
  second.expect_close_gradients(exact.down);
}

using MoeBackward = OnBackend;

TEST_P(MoeBackward, GivesAdaptersTheirGradients) {
  expect_close_with_adapters<formats::Nvfp4>(GetParam().device, {150, 96, 0});
  expect_close_with_adapters<formats::Fp8_128x128>(GetParam().device, {12, 288, 2});
}

TEST_P(MoeBackward, IsCloseToFloat64) {
  for (const Case& test : kCases) {
    if (test.tokens < 5) continue;  // the router's few gradients might all be near zero
    expect_close_gradients<formats::Fp8_128x128>(GetParam().device, test);
  }
  expect_close_gradients<formats::Mxfp8>(GetParam().device, {40, 128, 1});
  expect_close_gradients<formats::Mxfp4>(GetParam().device, {100, 96, 0});
  expect_close_gradients<formats::Nvfp4>(GetParam().device, {12, 288, 2});
}

TEST_P(MoeBackward, GivesOneGradientAloneWithTheSameBits) {
  Step<formats::Fp8_128x128> step(GetParam().device, {100, 128, 2});
  step.run_backward(step.workspace_size());
  const std::pair<Tensor MoeGradients::*, Buffer*> each[] = {
      {&MoeGradients::hidden, &step.d_hidden},
      {&MoeGradients::topk_weights, &step.d_weights},
      {&MoeGradients::gate_up, &step.d_gate_up},
      {&MoeGradients::down, &step.d_down},
      {&MoeGradients::gate_up_bias, &step.d_gate_up_bias},
      {&MoeGradients::down_bias, &step.d_down_bias}};
  for (const auto& [field, buffer] : each) {
    const auto expected = buffer->read();
    buffer->write(std::vector<uint8_t>(expected.size(), 0xFF));
    step.gradients = {};
    step.gradients.*field = buffer->view;
    step.run_backward(step.workspace_size());
    EXPECT_EQ(buffer->read(), expected);
  }
}

TEST_P(MoeBackward, TakesTheRoutingOfRunsThatAreSortedAlready) {
  constexpr int64_t kRuns = 2;
  constexpr int64_t kRows = 6;
  const std::vector<int32_t> counts = {2, 0, 1, 1, 0, 2};
  Buffer by_run(GetParam().device, RAGTILE_DTYPE_INT32, {kRuns, kExperts});
  by_run.write(counts);
  const Buffer routing(GetParam().device, RAGTILE_DTYPE_INT32, {kExperts + 2 * kRows});
  internal::merge_runs(by_run.view, routing.view, nullptr);
  EXPECT_THAT(routing.read<int32_t>(), testing::ElementsAre(3, 3, 6,           // ends
                                                            0, 1, 3, 2, 4, 5,  // rows
                                                            0, 1, 3, 2, 4, 5));
}

INSTANTIATE_TEST_SUITE_P(, MoeBackward, kBackends, kName);

TEST(MoeBackwardErrors, NameWhatDoesNotFit) {
  using Fp8Step = Step<formats::Fp8_128x128>;
  const auto expect_refused = [](auto spoil, const char* message, size_t missing_bytes = 0) {
    Fp8Step step({}, {5, 128, 0});
    const size_t bytes = step.workspace_size() - missing_bytes;
    spoil(step);
    EXPECT_THAT([&] { step.run_backward(bytes); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  };
  expect_refused([](Fp8Step&) {}, "workspace", 1);
  expect_refused([](Fp8Step& step) { step.options.routing = {}; }, "routing");
  expect_refused([](Fp8Step& step) { step.options.preactivations = {}; }, "preactivations");
  expect_refused([](Fp8Step& step) { step.gradients.hidden = step.dy.view; },
                 "gradients.hidden overlaps dy");
  expect_refused([](Fp8Step& step) { step.down.view = step.layer.down.view; },
                 "down_transposed.data has shape [3, 160, 128]");
  expect_refused(
      [](Fp8Step& step) {
        step.gradients.down.dtype = RAGTILE_DTYPE_BFLOAT16;
        step.gradients.accumulate_down = true;
      },
      "gradients.down is bfloat16");
}

}  // namespace
}  // namespace ragtile::small
