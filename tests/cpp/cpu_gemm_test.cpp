// On a CPU, a row's bits depend on neither its batch, the threads nor the instruction set.
#include <omp.h>

#include <span>

#include "exact_operands.hpp"

namespace ragtile {
namespace {

constexpr int kRows = 29;
constexpr int kColumns = 293;  // two blocks, and a last strip that is not whole

// With `kTiny`, products and sums are subnormal. With `kExtreme`, values also overflow and are NaN.
enum class Scales { kModerate, kTiny, kExtreme };

template <class Element>
std::span<Element> elements_of(const Tensor& tensor) {
  return {static_cast<Element*>(tensor.data),
          static_cast<size_t>(tensor.shape[0] * tensor.strides[0])};
}

// Replaces an operand's small integers with values whose sums depend on their order.
void scramble(const Quantized& operand, Scales scales, std::mt19937& random) {
  const bool is_extreme = scales == Scales::kExtreme;
  const auto number = [&] {
    const int least = scales == Scales::kTiny ? -136 : -76;
    const int exponent = scales == Scales::kModerate ? 0 : least + static_cast<int>(random() % 16);
    return std::ldexp(std::normal_distribution<float>()(random), exponent);
  };
  for (const Tensor& part : {operand.data, operand.scales}) {
    if (part.dtype == RAGTILE_DTYPE_BFLOAT16) {
      for (auto& each : elements_of<formats::BFloat16>(part))
        each = formats::BFloat16::from(number());
    } else if (part.dtype == RAGTILE_DTYPE_FLOAT32) {
      for (float& each : elements_of<float>(part)) each = number();
    } else if (part.dtype == RAGTILE_DTYPE_FLOAT8_E8M0) {
      for (uint8_t& code : elements_of<uint8_t>(part))
        code = is_extreme ? random() : (scales == Scales::kTiny ? 0 : 120) + random() % 12;
    } else if (part.dtype == RAGTILE_DTYPE_FLOAT8_E4M3) {
      for (uint8_t& code : elements_of<uint8_t>(part)) code = random() % 127 | (random() & 0x80);
      if (is_extreme) elements_of<uint8_t>(part)[5] = formats::E4M3::kNan;
    }
  }
}

std::vector<uint32_t> multiply(Quantized a, const Quantized& b, int first_row, int rows,
                               InstructionSet set, int threads) {
  for (Tensor* part : {&a.data, &a.scales}) {
    if (part->rank == 0) continue;
    part->data =
        static_cast<char*>(part->data) + first_row * part->strides[0] * size_of(part->dtype);
    part->shape[0] = rows;
  }
  const Buffer out({}, RAGTILE_DTYPE_FLOAT32, {rows, kColumns});
  const int usual_threads = omp_get_max_threads();
  omp_set_num_threads(threads);
  cpu::run(check_gemm(a, b, Groups::Kind::kWhole, {}, out.view, {}), set);
  omp_set_num_threads(usual_threads);
  return out.read<uint32_t>();
}

void expect_bits_of_baseline(const Quantized& a, const Quantized& b, InstructionSet set) {
  const auto expected = multiply(a, b, 0, kRows, InstructionSet::kBaseline, 1);
  for (const auto& [first_row, rows, threads] :
       {std::array{0, kRows, 5}, {3, 1, 1}, {28, 1, 3}, {7, 2, 1}, {1, 10, 2}}) {
    const auto actual = multiply(a, b, first_row, rows, set, threads);
    EXPECT_TRUE(std::equal(actual.begin(), actual.end(), expected.begin() + first_row * kColumns))
        << rows << " rows on " << threads << " threads";
  }
}

using CpuGemm = OnBackend;

TEST_P(CpuGemm, GivesARowTheBitsOfTheBaselineInAnyBatch) {
  std::mt19937 random(7);
  for (const auto [rows, weights] : kGemmPairs) {
    using enum Scales;
    for (const auto& [of_rows, scales] : {std::pair{kModerate, kModerate},
                                          {kTiny, kModerate},
                                          {kModerate, kTiny},
                                          {kExtreme, kExtreme}}) {
      const int64_t k = of_rows == scales && scales == kModerate
                            ? 1312
                            : 160;  // two passes, and a part of a k block
      SCOPED_TRACE(testing::Message() << formats::name_of(rows) << " times "
                                      << formats::name_of(weights) << ", K " << k);
      const ExactOperand a({}, {rows}, 1, kRows, k);
      const bool has_zero_points = weights == RAGTILE_FORMAT_INT4_G64;
      const ExactOperand b({}, {.format = weights, .has_zero_points = has_zero_points}, 1, kColumns,
                           k);
      scramble(a.view, of_rows, random);
      scramble(b.view, scales, random);
      expect_bits_of_baseline(a.matrix(), b.view, GetParam().set);
    }
  }
}

// Their products are not exact, so only a fused multiply-add gives these bits.
TEST_P(CpuGemm, GivesTheBitsOfTheBaselineWithInt4ScalesInFloat32) {
  std::mt19937 random(8);
  const ExactOperand a({}, {RAGTILE_FORMAT_BFLOAT16}, 1, kRows, 256);
  ExactOperand b({}, {RAGTILE_FORMAT_INT4_G32}, 1, kColumns, 256);
  const Buffer scales({}, RAGTILE_DTYPE_FLOAT32, {1, kColumns, 8});
  b.view.scales = scales.view;
  scramble(a.view, Scales::kModerate, random);
  scramble(b.view, Scales::kModerate, random);
  expect_bits_of_baseline(a.matrix(), b.view, GetParam().set);
}

INSTANTIATE_TEST_SUITE_P(, CpuGemm,
                         testing::Values(kBaseline, Backend{"avx2", {}, InstructionSet::kAvx2},
                                         Backend{"avx512", {}, InstructionSet::kAvx512},
                                         Backend{"avx512_bf16", {}, InstructionSet::kAvx512Bf16}),
                         kName);

}  // namespace
}  // namespace ragtile
