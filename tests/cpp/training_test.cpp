// The backward pass through the C++ interface. Small enough for compute-sanitizer.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "backends.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

const std::vector<int32_t> kEnds = {1, 1, 130, 147, 420};
constexpr int64_t kGroups = 5;
constexpr int64_t kRows = 432;

// A matrix of 7s and -7s, which quantize exactly, and its transposed copy.
struct Operand {
  Operand(const Backend& backend, const Tensor& offs, ragtile_format format, int64_t columns)
      : plain(backend.device, RAGTILE_DTYPE_FLOAT32, {kRows, columns}),
        data(backend.device, RAGTILE_DTYPE_FLOAT8_E4M3, {columns, kRows + 32 * kGroups}),
        scales(backend.device, RAGTILE_DTYPE_FLOAT32,
               {format == RAGTILE_FORMAT_FP8_1X128 ? columns : ceil_div(columns, 128),
                kRows / 128 + kGroups + 1}),
        transposed{format, data.view, scales.view} {
    std::mt19937 random(columns);
    values = generate(plain, [&] { return random() % 2 == 0 ? 7.0F : -7.0F; });
    plain.write(values);
    if (backend.device.type == RAGTILE_DEVICE_CUDA) {
      quantize_both_ways(plain.view, &offs, nullptr, &transposed);
    } else {
      cpu::run(check_both_ways(plain.view, offs, nullptr, &transposed, {}), backend.set);
    }
  }

  Buffer plain;
  Buffer data;
  Buffer scales;
  Quantized transposed;
  std::vector<float> values;
};

Buffer offsets(Device device) {
  Buffer offs(device, RAGTILE_DTYPE_INT32, {kGroups});
  offs.write(kEnds);
  return offs;
}

int64_t group_of(int64_t row) { return std::ranges::upper_bound(kEnds, row) - kEnds.begin(); }

void expect_exact_gradient(const Backend& backend, int64_t n, int64_t k, ragtile_dtype dtype,
                           const WeightGradientOptions& options) {
  const Buffer offs = offsets(backend.device);
  const Operand dy(backend, offs.view, RAGTILE_FORMAT_FP8_1X128, n);
  const Operand x(backend, offs.view, RAGTILE_FORMAT_FP8_128X128, k);
  Buffer out(backend.device, dtype, {kGroups, n, k});
  std::vector<float> expected(out.size(), options.accumulate ? 0.5F : 0);
  if (options.accumulate) out.write(expected);
  if (backend.device.type == RAGTILE_DEVICE_CUDA) {
    weight_gradient(dy.transposed, x.transposed, offs.view, out.view, options);
  } else {
    cpu::run(check_weight_gradient(dy.transposed, x.transposed, offs.view, out.view, options),
             backend.set);
  }

  for (int64_t row = 0; row < kEnds.back(); ++row) {
    for (int64_t i = 0; i < n; ++i) {
      float* const sums = &expected[(group_of(row) * n + i) * k];
      for (int64_t j = 0; j < k; ++j) sums[j] += dy.values[row * n + i] * x.values[row * k + j];
    }
  }
  visit_float(dtype, [&]<class Out>(Out) {
    const auto actual = out.read<Out>();
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].value(), Out::from(expected[i]).value()) << "row " << i / k;
    }
  });
}

using Gradients = OnBackend;

TEST_P(Gradients, OfWeightsAreExactOnIntegers) {
  for (const int max_sms : {1, 4}) {  // wide tiles, and pairs
    expect_exact_gradient(GetParam(), 141, 520, RAGTILE_DTYPE_BFLOAT16, {.max_sms = max_sms});
    expect_exact_gradient(GetParam(), 141, 260, RAGTILE_DTYPE_FLOAT32, {true, false, max_sms});
    expect_exact_gradient(GetParam(), 5, 131, RAGTILE_DTYPE_FLOAT32, {true, false, max_sms});
  }
}

TEST_P(Gradients, OfBiasesAreExactOnIntegers) {
  constexpr int64_t kColumns = 77;
  const Buffer offs = offsets(GetParam().device);
  const Operand dy(GetParam(), offs.view, RAGTILE_FORMAT_FP8_1X128, kColumns);
  const Buffer out(GetParam().device, RAGTILE_DTYPE_FLOAT32, {kGroups, kColumns});
  bias_gradient(dy.plain.view, offs.view, out.view);
  std::vector<float> expected(out.size());
  for (int64_t i = 0; i < kEnds.back() * kColumns; ++i) {
    expected[group_of(i / kColumns) * kColumns + i % kColumns] += dy.values[i];
  }
  EXPECT_EQ(out.read<float>(), expected);
}

INSTANTIATE_TEST_SUITE_P(, Gradients, kBackends, kName);

TEST(WeightGradient, NamesWhatDoesNotFit) {
  const Buffer offs = offsets({});
  const Operand dy(kBaseline, offs.view, RAGTILE_FORMAT_FP8_1X128, 8);
  Operand x(kBaseline, offs.view, RAGTILE_FORMAT_FP8_128X128, 8);
  const Buffer out({}, RAGTILE_DTYPE_BFLOAT16, {kGroups, 8, 8});
  const auto refusal = [&](const Quantized& second, const WeightGradientOptions& options = {}) {
    EXPECT_NE(
        ragtile_weight_gradient(&dy.transposed, &second, &offs.view, &out.view, &options, nullptr),
        RAGTILE_OK);
    return ragtile_last_error();
  };
  using testing::HasSubstr;
  EXPECT_THAT(refusal(dy.transposed), HasSubstr("x has format fp8_1x128"));
  EXPECT_THAT(refusal(x.transposed, {.accumulate = true}), HasSubstr("out is bfloat16"));
  x.transposed.data.shape[1] = kRows;
  EXPECT_THAT(refusal(x.transposed), HasSubstr("x.data has shape [8, 432]; it must be [8, 592]"));
}

TEST(Bands, StayInBoundsWhateverTheOffsets) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int32_t> ends(random() % 9);
    for (int32_t& end : ends) end = static_cast<int32_t>(random() >> random() % 32);
    const Groups groups{Groups::Kind::kEnds, static_cast<int32_t>(ends.size()),
                        static_cast<int32_t>(random() % 1000), 0, ends.data()};
    for (int k_block = 0; k_block < transposed_k_blocks(groups.total_rows, groups.count);
         ++k_block) {
      // A window clips what passes the far edge, so only the near one matters.
      const Band band = band_of(groups, k_block);
      ASSERT_GE(band.row, 0);
      ASSERT_GE(band.column, 0);
    }
  }
}

}  // namespace
}  // namespace ragtile
