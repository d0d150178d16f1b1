// Every backend and instruction set through the C++ interface. Small enough for compute-sanitizer.
#include <numeric>
#include <random>

#include "backends.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

using formats::E4M3;

// The bytes of the data, the scales, the global scale and the decoded values.
template <class Format>
auto round_trip(const Backend& backend, ragtile_format format, int64_t rows, int64_t columns) {
  constexpr bool kWideScales = sizeof(typename Format::Scale) == 4;
  constexpr bool kFp4 = Format::Element::kPerByte == 2;
  const bool nvfp4 = format == RAGTILE_FORMAT_NVFP4;
  const Device device = backend.device;
  const int64_t across = ceil_div(columns, Format::kBlockColumns);

  std::mt19937 random(5);
  Buffer x(device, RAGTILE_DTYPE_BFLOAT16, {2, rows, columns});
  x.write(generate(x, [&] { return static_cast<uint16_t>(0x3C00 + (random() & 0x83FF)); }));
  const Buffer data(device, kFp4 ? RAGTILE_DTYPE_UINT8 : RAGTILE_DTYPE_FLOAT8_E4M3,
                    {2, rows, ceil_div(columns, Format::Element::kPerByte)});
  const Buffer scales =
      kWideScales
          ? Buffer(device, RAGTILE_DTYPE_FLOAT32, {2, ceil_div(rows, Format::kBlockRows), across})
          : Buffer(device, nvfp4 ? RAGTILE_DTYPE_FLOAT8_E4M3 : RAGTILE_DTYPE_FLOAT8_E8M0,
                   {2, round_up(rows, 128), round_up(across, 4)});
  const Buffer global_scale(device, RAGTILE_DTYPE_FLOAT32, {2});
  const Buffer decoded(device, RAGTILE_DTYPE_FLOAT16, {2, rows, columns});

  const Quantized q{
      .format = format,
      .data = data.view,
      .scales = scales.view,
      .global_scale = nvfp4 ? global_scale.view : Tensor{},
      .scale_layout = kWideScales ? RAGTILE_SCALES_ROW_MAJOR : RAGTILE_SCALES_SWIZZLED,
      .columns = columns};
  const QuantizeOptions options{.find_global_scale = nvfp4};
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

TEST_P(Quantizers, GiveTheBytesOfTheBaseline) {
  for (int code = RAGTILE_FORMAT_FP8_1X128; code <= RAGTILE_FORMAT_NVFP4; ++code) {
    const auto format = static_cast<ragtile_format>(code);
    visit_format(format, [&]<class Format>(Format) {
      for (const auto& [rows, columns] : {std::pair{129, 80}, {3, 1101}, {1, 1}, {128, 256}}) {
        EXPECT_TRUE(round_trip<Format>(GetParam(), format, rows, columns) ==
                    round_trip<Format>(kBaseline, format, rows, columns))
            << "format " << code << ", " << rows << " x " << columns;
      }
    });
  }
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

// Small integers and power-of-two scales, so that every sum is exact.
void expect_exact_gemm(const Backend& backend, const GemmCase& test, ragtile_dtype dtype,
                       int max_sms) {
  const bool masked = test.capacity > 0;
  std::vector<int32_t> numbers = test.sizes;
  if (!masked) std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
  const std::vector<int64_t> owners = test.owners();
  const int64_t groups = std::ssize(numbers);
  const int64_t m = std::ssize(owners);
  const int64_t k_blocks = ceil_div(test.k, 128);
  const int64_t n_blocks = ceil_div(test.n, 128);

  const Device device = backend.device;
  Buffer a(device, RAGTILE_DTYPE_FLOAT8_E4M3, {m, test.k});
  Buffer b(device, RAGTILE_DTYPE_FLOAT8_E4M3, {groups, test.n, test.k});
  Buffer a_scales(device, RAGTILE_DTYPE_FLOAT32, {m, k_blocks});
  Buffer b_scales(device, RAGTILE_DTYPE_FLOAT32, {groups, n_blocks, k_blocks});
  Buffer bias(device, RAGTILE_DTYPE_FLOAT32, {groups, test.n});
  Buffer offs(device, RAGTILE_DTYPE_INT32, {groups});
  const Buffer out(device, dtype, {m, test.n});
  std::mt19937 random(6);
  const auto code = [&] { return E4M3::from(static_cast<float>(random() % 7) - 3); };
  const auto scale = [&] { return static_cast<float>(1 << random() % 3); };
  const auto [x, w] = std::pair{generate(a, code), generate(b, code)};
  const auto [x_scales, w_scales] = std::pair{generate(a_scales, scale), generate(b_scales, scale)};
  const auto biases = generate(bias, scale);
  a.write(x);
  b.write(w);
  a_scales.write(x_scales);
  b_scales.write(w_scales);
  bias.write(biases);
  offs.write(numbers);

  const auto by_group = [&](const Tensor& flat) {
    return masked ? tensor(flat.data, flat.dtype, {groups, test.capacity, flat.shape[1]}, device)
                  : flat;
  };
  const Quantized rows{RAGTILE_FORMAT_FP8_1X128, by_group(a.view), by_group(a_scales.view)};
  const Quantized weights{RAGTILE_FORMAT_FP8_128X128, b.view, b_scales.view};
  const GemmOptions options{.bias = bias.view, .max_sms = max_sms};
  if (device.type == RAGTILE_DEVICE_CPU) {
    const auto kind = masked ? Groups::Kind::kCounts : Groups::Kind::kEnds;
    cpu::run(check_gemm(rows, weights, kind, offs.view, by_group(out.view), options), backend.set);
  } else if (masked) {
    masked_grouped_gemm(rows, weights, offs.view, by_group(out.view), options);
  } else {
    grouped_gemm(rows, weights, offs.view, out.view, options);
  }

  std::vector<float> expected(m * test.n);
  for (int64_t row = 0; row < m; ++row) {
    const int64_t group = owners[row];
    if (group < 0) continue;
    for (int64_t column = 0; column < test.n; ++column) {
      float sum = biases[group * test.n + column];
      for (int64_t k = 0; k < test.k; ++k) {
        sum += x[row * test.k + k].value() * x_scales[row * k_blocks + k / 128] *
               w[(group * test.n + column) * test.k + k].value() *
               w_scales[(group * n_blocks + column / 128) * k_blocks + k / 128];
      }
      expected[row * test.n + column] = sum;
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
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const int max_sms : {1, 4, 0}) {  // wide tiles, pairs, and narrow tiles
    expect_exact_gemm(GetParam(), {{1, 0, 67, 13, 130, 7}, 9, 392, 1168}, RAGTILE_DTYPE_BFLOAT16,
                      max_sms);
    expect_exact_gemm(GetParam(), {{387, 3, 250}, 0, 648, 144}, RAGTILE_DTYPE_BFLOAT16, max_sms);
    expect_exact_gemm(GetParam(), {{201, 135}, 2, 260, 16}, RAGTILE_DTYPE_FLOAT32, max_sms);
    expect_exact_gemm(GetParam(), {{5, 70}, 3, 131, 128}, RAGTILE_DTYPE_FLOAT16, max_sms);
  }
}

TEST_P(Gemm, IsExactWhenMasked) {
  if (!can_multiply()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const int max_sms : {1, 4, 0}) {
    expect_exact_gemm(GetParam(), {{150, 0, 67, 1}, 0, 392, 272, 150}, RAGTILE_DTYPE_BFLOAT16,
                      max_sms);
    expect_exact_gemm(GetParam(), {{3, 7}, 0, 131, 128, 7}, RAGTILE_DTYPE_FLOAT32, max_sms);
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantizers, kBackends, kName);
INSTANTIATE_TEST_SUITE_P(, Gemm, kBackends, kName);

}  // namespace
}  // namespace ragtile
