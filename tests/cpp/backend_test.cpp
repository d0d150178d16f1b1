// Every backend and instruction set through the C++ interface. Small enough for compute-sanitizer.
#include <numeric>
#include <random>

#include "backends.hpp"
#include "exact_operands.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

struct Variant {
  bool transposed = false;  // the same values, stored column by column
  bool search = false;
  bool weighted = false;
};

// The bytes of the data, the scales, the global scale and the decoded values.
template <class Format>
auto round_trip(const Backend& backend, ragtile_format format, int64_t rows, int64_t columns,
                Variant variant = {}) {
  constexpr bool kWideScales = sizeof(typename Format::Scale) > 1;
  constexpr bool kFp4 = Format::Element::kPerByte == 2;
  const bool nvfp4 = format == RAGTILE_FORMAT_NVFP4;
  const Device device = backend.device;
  const int64_t across = ceil_div(columns, Format::kBlockColumns);

  std::mt19937 random(5);
  Buffer x(device, RAGTILE_DTYPE_BFLOAT16, {2, rows, columns});
  if (variant.transposed) {
    x.view.strides[1] = 1;
    x.view.strides[2] = rows;
  }
  std::vector<uint16_t> codes(x.size());
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    const int64_t place = i - i % (rows * columns) + i / columns % rows * x.view.strides[1] +
                          i % columns * x.view.strides[2];
    codes[place] = 0x3C00 + (random() & 0x83FF);
  }
  x.write(codes);
  Buffer importance(device, RAGTILE_DTYPE_FLOAT32, {2, columns});
  importance.write(generate(importance, [&] { return static_cast<float>(random() % 100); }));
  const Buffer data(device, kFp4 ? RAGTILE_DTYPE_UINT8 : RAGTILE_DTYPE_FLOAT8_E4M3,
                    {2, rows, ceil_div(columns, Format::Element::kPerByte)});
  const Buffer scales =
      kWideScales
          ? Buffer(device, Format::Scale::kDtype, {2, ceil_div(rows, Format::kBlockRows), across})
          : Buffer(device, nvfp4 ? RAGTILE_DTYPE_FLOAT8_E4M3 : RAGTILE_DTYPE_FLOAT8_E8M0,
                   {2, round_up(rows, 128), round_up(across, 4)});
  const Buffer global_scale(device, RAGTILE_DTYPE_FLOAT32, {2});
  const Buffer zero_points(device, RAGTILE_DTYPE_UINT8, {2, rows, across});
  const Buffer decoded(device, RAGTILE_DTYPE_FLOAT16, {2, rows, columns});

  const Quantized q{
      .format = format,
      .data = data.view,
      .scales = scales.view,
      .global_scale = nvfp4 ? global_scale.view : Tensor{},
      .scale_layout = kWideScales ? RAGTILE_SCALES_ROW_MAJOR : RAGTILE_SCALES_SWIZZLED,
      .columns = columns,
      .zero_points = formats::HasZeroPoints<Format> && rows % 2 == 1 ? zero_points.view : Tensor{}};
  const QuantizeOptions options{
      .find_global_scale = nvfp4,
      .method = variant.search ? RAGTILE_QUANTIZE_SEARCH : RAGTILE_QUANTIZE_NEAREST,
      .importance = variant.weighted ? importance.view : Tensor{}};
  if (device.type == RAGTILE_DEVICE_CUDA) {
    quantize(x.view, q, options);
    dequantize(q, decoded.view);
  } else {
    cpu::run(check_quantize(x.view, q, options), backend.set);
    cpu::run(check_dequantize(q, decoded.view), backend.set);
  }
  return std::array{data.read(), scales.read(), global_scale.read(), decoded.read()};
}

using Quantizers = OnBackend;

void expect_bytes_of_baseline(const Backend& backend, Variant variant) {
  const Variant contiguous{.search = variant.search, .weighted = variant.weighted};
  for (const formats::FormatInfo& format : formats::kFormatTable) {
    if (variant.search && !format.has_search) continue;
    visit_format(format.id, [&]<class Format>(Format) {
      for (const auto& [rows, columns] :
           {std::pair{129, 80}, {3, 1101}, {1, 1}, {128, 256}, {136, 131}}) {
        EXPECT_TRUE(round_trip<Format>(backend, format.id, rows, columns, variant) ==
                    round_trip<Format>(kBaseline, format.id, rows, columns, contiguous))
            << format.name << ", " << rows << " x " << columns;
      }
    });
  }
}

TEST_P(Quantizers, GiveTheBytesOfTheBaseline) { expect_bytes_of_baseline(GetParam(), {}); }

TEST_P(Quantizers, ReadATransposedInput) {
  expect_bytes_of_baseline(GetParam(), {.transposed = true});
}

TEST_P(Quantizers, SearchAsTheBaselineDoes) {
  for (const bool transposed : {false, true}) {
    for (const bool weighted : {false, true}) {
      SCOPED_TRACE(testing::Message() << "transposed " << transposed << ", weighted " << weighted);
      expect_bytes_of_baseline(GetParam(), {transposed, true, weighted});
    }
  }
}

TEST_P(Quantizers, FindAGlobalScaleThatIsZero) {
  const Device device = GetParam().device;
  Buffer x(device, RAGTILE_DTYPE_FLOAT32, {3, 9, 48});
  std::vector<float> values(x.size(), 1);
  values[9 * 48 - 1] = -2688;
  values.back() = 3 * 2688;
  x.write(values);
  const Buffer data(device, RAGTILE_DTYPE_UINT8, {3, 9, 24});
  const Buffer scales(device, RAGTILE_DTYPE_FLOAT8_E4M3, {3, 9, 3});
  const Buffer decoded(device, RAGTILE_DTYPE_FLOAT32, {3, 9, 48});
  const auto found = [&](const std::vector<float>& given, const QuantizeOptions& options = {}) {
    Buffer global_scale(device, RAGTILE_DTYPE_FLOAT32, {std::ssize(given)});
    global_scale.write(given);
    const Quantized q{RAGTILE_FORMAT_NVFP4, data.view, scales.view, global_scale.view};
    quantize(x.view, q, options);
    dequantize(q, decoded.view);
    return global_scale.read<float>();
  };
  EXPECT_EQ(found({0, 0.5, 0}), (std::vector<float>{1, 0.5, 3}));
  EXPECT_EQ(decoded.read<float>().back(), values.back());
  EXPECT_EQ(found({0}), std::vector<float>{3});
  EXPECT_EQ(found({0}, {.keep_global_scale = true}), std::vector<float>{0});
  EXPECT_TRUE(is_nan(decoded.read<float>().back()));
}

TEST_P(Quantizers, WriteZerosInTheScalesPadding) {
  const auto scales = round_trip<formats::Nvfp4>(GetParam(), RAGTILE_FORMAT_NVFP4, 129, 80)[1];
  EXPECT_EQ(std::ranges::count(scales, 0), 2 * (256 * 8 - 129 * 5));
  EXPECT_EQ(std::ranges::count(scales, 0xFF), 0);
}

struct GemmCase {
  std::vector<int32_t> sizes;
  int64_t spare;
  int64_t n;
  int64_t k;
  int64_t capacity = 0;  // for a masked GEMM
  bool is_dense = false;

  static GemmCase dense(int32_t m, int64_t n, int64_t k) { return {{m}, 0, n, k, 0, true}; }

  // The group of each row, or -1.
  [[nodiscard]] std::vector<int64_t> owners() const {
    std::vector<int64_t> owners;
    for (int64_t group = 0; group < std::ssize(sizes); ++group) {
      owners.insert(owners.end(), sizes[group], group);
      if (capacity > 0) owners.resize((group + 1) * capacity, -1);
    }
    owners.resize(owners.size() + spare, -1);
    return owners;
  }
};

struct Pair {
  OperandKind rows;
  OperandKind weights;
};

constexpr Pair kBlockFp8{{RAGTILE_FORMAT_FP8_1X128}, {RAGTILE_FORMAT_FP8_128X128}};

// The pairs of the table but for block FP8, in each of their layouts.
std::vector<Pair> row_scaled_pairs() {
  std::vector<Pair> pairs;
  for (const auto [a, b] : kGemmPairs) {
    if (b == RAGTILE_FORMAT_FP8_128X128) continue;
    pairs.push_back({{a}, {b}});
    if (b == RAGTILE_FORMAT_BFLOAT16) continue;
    const formats::FormatInfo& format = formats::info_of(b);
    if (b == RAGTILE_FORMAT_FP8_1X128) {
      pairs.push_back({{a}, {b, Sharing::kRow}});
      pairs.push_back({{a}, {b, Sharing::kMatrix}});
    } else {
      pairs.push_back({{a},
                       {b, Sharing::kBlock, size_of(format.scale_dtype) == 1,
                        format.elements_per_byte == 2, format.has_zero_points}});
    }
  }
  return pairs;
}

void expect_exact_gemm(const Backend& backend, const GemmCase& test, ragtile_dtype dtype,
                       int max_sms, const Pair& pair = kBlockFp8) {
  using Kind = Groups::Kind;
  const bool masked = test.capacity > 0;
  std::vector<int32_t> numbers = test.sizes;
  if (!masked) std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
  const std::vector<int64_t> owners = test.owners();
  const int64_t groups = std::ssize(numbers);
  const int64_t m = std::ssize(owners);
  SCOPED_TRACE(testing::Message() << formats::name_of(pair.rows.format) << " times "
                                  << formats::name_of(pair.weights.format) << ", M " << m << ", K "
                                  << test.k << ", max_sms " << max_sms);

  const Device device = backend.device;
  const ExactOperand a(device, pair.rows, masked ? groups : 1, masked ? test.capacity : m, test.k);
  const ExactOperand b(device, pair.weights, groups, test.n, test.k);
  Buffer bias(device, RAGTILE_DTYPE_FLOAT32, {groups, test.n});
  Buffer offs(device, RAGTILE_DTYPE_INT32, {groups});
  const Buffer out(device, dtype, {m, test.n});
  std::mt19937 random(6);
  const auto biases = generate(bias, [&] { return static_cast<float>(1 << random() % 3); });
  bias.write(biases);
  offs.write(numbers);

  const Quantized rows = masked ? a.view : a.matrix();
  const Tensor result =
      masked ? tensor(out.view.data, dtype, {groups, test.capacity, test.n}, device) : out.view;
  const GemmOptions options{.bias = bias.view, .max_sms = max_sms};
  if (device.type == RAGTILE_DEVICE_CPU && test.is_dense) {
    cpu::run(check_gemm(rows, b.view, Kind::kWhole, {}, result, options), backend.set);
  } else if (device.type == RAGTILE_DEVICE_CPU) {
    const Kind kind = masked ? Kind::kCounts : Kind::kEnds;
    cpu::run(check_gemm(rows, b.view, kind, offs.view, result, options), backend.set);
  } else if (test.is_dense) {
    gemm(rows, b.view, result, options);
  } else if (masked) {
    masked_grouped_gemm(rows, b.view, offs.view, result, options);
  } else {
    grouped_gemm(rows, b.view, offs.view, result, options);
  }

  std::vector<float> expected(m * test.n);
  for (int64_t row = 0; row < m; ++row) {
    if (owners[row] < 0) continue;
    const float* const x = &a.values[row * test.k];
    for (int64_t column = 0; column < test.n; ++column) {
      const int64_t channel = owners[row] * test.n + column;
      expected[row * test.n + column] =
          std::inner_product(x, x + test.k, &b.values[channel * test.k], biases[channel]);
    }
  }
  visit_float(dtype, [&]<class Out>(Out) {
    const auto actual = out.read<Out>();
    for (int64_t i = 0; i < m * test.n; ++i) {
      ASSERT_EQ(actual[i].value(), Out::from(expected[i]).value())
          << "row " << i / test.n << ", column " << i % test.n << " of " << test.n;
    }
  });
}

using Gemm = OnBackend;

TEST_P(Gemm, IsExactOnIntegers) {
  for (const int max_sms : {1, 4, 0}) {  // wide tiles, pairs, and narrow tiles
    expect_exact_gemm(GetParam(), {{1, 0, 67, 13, 130, 7}, 9, 392, 1168}, RAGTILE_DTYPE_BFLOAT16,
                      max_sms);
    expect_exact_gemm(GetParam(), {{387, 3, 250}, 0, 648, 144}, RAGTILE_DTYPE_BFLOAT16, max_sms);
    expect_exact_gemm(GetParam(), {{201, 135}, 2, 260, 16}, RAGTILE_DTYPE_FLOAT32, max_sms);
    expect_exact_gemm(GetParam(), {{5, 70}, 3, 131, 128}, RAGTILE_DTYPE_FLOAT16, max_sms);
  }
}

TEST_P(Gemm, IsExactWhenMasked) {
  for (const int max_sms : {1, 4, 0}) {
    expect_exact_gemm(GetParam(), {{150, 0, 67, 1}, 0, 392, 272, 150}, RAGTILE_DTYPE_BFLOAT16,
                      max_sms);
    expect_exact_gemm(GetParam(), {{3, 7}, 0, 131, 128, 7}, RAGTILE_DTYPE_FLOAT32, max_sms);
  }
}

TEST_P(Gemm, IsExactWithScalesForEachWeightRow) {
  for (const Pair& pair : row_scaled_pairs()) {
    for (const int max_sms : {1, 4, 0}) {
      expect_exact_gemm(GetParam(), {{1, 0, 67, 13, 130}, 9, 264, 672}, RAGTILE_DTYPE_BFLOAT16,
                        max_sms, pair);
      expect_exact_gemm(GetParam(), {{70, 0, 1}, 0, 264, 512, 70}, RAGTILE_DTYPE_FLOAT32, max_sms,
                        pair);
    }
    expect_exact_gemm(GetParam(), {{5, 70}, 3, 131, 160}, RAGTILE_DTYPE_FLOAT16, 0, pair);
    expect_exact_gemm(GetParam(), {{3, 7}, 0, 131, 32, 7}, RAGTILE_DTYPE_BFLOAT16, 0, pair);
  }
}

void expect_exact_dense_gemms(const Backend& backend, const Pair& pair) {
  // On a GPU these stream the weights.
  expect_exact_gemm(backend, GemmCase::dense(1, 200, 1184), RAGTILE_DTYPE_BFLOAT16, 0, pair);
  expect_exact_gemm(backend, GemmCase::dense(9, 131, 160), RAGTILE_DTYPE_FLOAT32, 1, pair);
  expect_exact_gemm(backend, GemmCase::dense(40, 72, 512), RAGTILE_DTYPE_FLOAT16, 0, pair);
  // These have too few SMs for that. In the block FP8 kernel they get wide, medium and narrow
  // tiles.
  for (const int max_sms : {1, 4, 8})
    expect_exact_gemm(backend, GemmCase::dense(100, 200, 288), RAGTILE_DTYPE_BFLOAT16, max_sms,
                      pair);
  // Narrow tiles of rows that are not whole vectors.
  expect_exact_gemm(backend, GemmCase::dense(100, 131, 160), RAGTILE_DTYPE_BFLOAT16, 8, pair);
}

TEST_P(Gemm, IsExactWhenDense) {
  expect_exact_dense_gemms(GetParam(), kBlockFp8);
  for (const Pair& pair : row_scaled_pairs()) expect_exact_dense_gemms(GetParam(), pair);
}

TEST_P(Quantizers, DecodeWithScalesForEachRow) {
  const Device device = GetParam().device;
  for (const Pair& pair : row_scaled_pairs()) {
    if (pair.weights.format == RAGTILE_FORMAT_BFLOAT16) continue;
    const ExactOperand q(device, pair.weights, 2, 67, 160);
    const Buffer decoded(device, RAGTILE_DTYPE_FLOAT32, {2, 67, 160});
    if (on_gpu()) {
      dequantize(q.view, decoded.view);
    } else {
      cpu::run(check_dequantize(q.view, decoded.view), GetParam().set);
    }
    EXPECT_TRUE(decoded.read<float>() == q.values) << formats::name_of(pair.weights.format);
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantizers, kBackends, kName);
INSTANTIATE_TEST_SUITE_P(, Gemm, kBackends, kName);

}  // namespace
}  // namespace ragtile
