// What only a C or C++ caller can get wrong.
#include <gmock/gmock.h>

#include "buffer.hpp"

namespace ragtile {
namespace {

using testing::HasSubstr;

class Errors : public testing::Test {
 protected:
  void expect_failure(ragtile_status actual, ragtile_status expected, const char* message) {
    EXPECT_EQ(actual, expected);
    EXPECT_THAT(ragtile_last_error(), HasSubstr(message));
  }

  void expect_gemm_refused(const char* message, ragtile_status status = RAGTILE_INVALID_VALUE) {
    expect_failure(ragtile_gemm(&a, &b, &out, nullptr, nullptr), status, message);
  }

  Buffer codes{{}, RAGTILE_DTYPE_FLOAT8_E4M3, {4, 32}};
  Buffer row_scales{{}, RAGTILE_DTYPE_FLOAT32, {4, 1}};
  Buffer block_scale{{}, RAGTILE_DTYPE_FLOAT32, {1, 1}};
  Buffer values{{}, RAGTILE_DTYPE_FLOAT32, {4, 32}};
  Buffer result{{}, RAGTILE_DTYPE_FLOAT32, {4, 4}};
  Quantized a{RAGTILE_FORMAT_FP8_1X128, codes.view, row_scales.view};
  Quantized b{RAGTILE_FORMAT_FP8_128X128, codes.view, block_scale.view};
  Tensor out = result.view;
};

TEST_F(Errors, NoneWithNullOptions) {
  EXPECT_EQ(ragtile_quantize(&values.view, &a, nullptr, nullptr), RAGTILE_OK);
  EXPECT_EQ(ragtile_gemm(&a, &b, &out, nullptr, nullptr), RAGTILE_OK);
}

TEST_F(Errors, OptionsOfTheSearch) {
  const Buffer nibbles({}, RAGTILE_DTYPE_UINT8, {4, 16});
  const Buffer exponents({}, RAGTILE_DTYPE_FLOAT8_E8M0, {4, 1});
  Buffer importance({}, RAGTILE_DTYPE_FLOAT32, {32});
  QuantizeOptions options{.importance = importance.view};
  const auto expect_refused = [&](const char* message) {
    expect_failure(ragtile_quantize(&values.view, &a, &options, nullptr), RAGTILE_INVALID_VALUE,
                   message);
  };
  expect_refused("importance is given, but method is nearest");
  options.method = RAGTILE_QUANTIZE_SEARCH;
  expect_refused("method is search, but fp8_1x128 has no search");
  a = {RAGTILE_FORMAT_MXFP4, nibbles.view, exponents.view};
  importance.write(std::vector<float>(32, -2));
  expect_refused("importance is -2 for column 0 of matrix 0");
  options.importance = values.view;
  expect_refused("importance has shape [4, 32]; it must be [1, 32]");
  options.importance = tensor(nibbles.view.data, RAGTILE_DTYPE_FLOAT32, {32});
  expect_refused("overlaps importance");
  EXPECT_EQ(ragtile_quantize(&values.view, &a, nullptr, nullptr), RAGTILE_OK);
}

TEST_F(Errors, NullArgument) {
  expect_failure(ragtile_gemm(&a, nullptr, &out, nullptr, nullptr), RAGTILE_INVALID_VALUE,
                 "b is null");
}

TEST_F(Errors, NullData) {
  a.scales.data = nullptr;
  expect_gemm_refused("a.scales has elements but its data is null");
}

TEST_F(Errors, StructLeftZero) {
  b = {};
  expect_gemm_refused("b.data is absent");
}

TEST_F(Errors, RowsThatBreakThe16ByteRule) {
  a.data.shape[1] = b.data.shape[1] = 24;
  b.data.strides[0] = 24;
  expect_gemm_refused("b.data is at", RAGTILE_INVALID_LAYOUT);
  expect_gemm_refused("with strides [24, 1]; its rows must be contiguous", RAGTILE_INVALID_LAYOUT);
}

TEST_F(Errors, WrongDtype) {
  out.dtype = RAGTILE_DTYPE_INT32;
  expect_gemm_refused("out is int32; it must be bfloat16 or float16 or float32",
                      RAGTILE_INVALID_DTYPE);
}

TEST_F(Errors, TooManyRows) {
  a.data.shape[0] = int64_t{1} << 31;
  expect_gemm_refused("a.data has size 2147483648 in dimension 0; the limit is 2147483647");
}

TEST_F(Errors, MixedDevices) {
  out.device = {RAGTILE_DEVICE_CUDA, 1};
  expect_gemm_refused("out is on cuda:1 but a.data is on cpu");
}

TEST_F(Errors, DeviceThatDoesNotExist) {
  for (Tensor* part : {&a.data, &a.scales, &b.data, &b.scales, &out}) {
    part->device = {RAGTILE_DEVICE_CUDA, 99};
  }
  EXPECT_NE(ragtile_gemm(&a, &b, &out, nullptr, nullptr), RAGTILE_OK);
  EXPECT_THAT(ragtile_last_error(), HasSubstr("CUDA"));
}

TEST_F(Errors, OutputThatOverlapsItself) {
  values.view.strides[0] = 16;
  expect_failure(ragtile_dequantize(&a, &values.view, nullptr), RAGTILE_INVALID_VALUE,
                 "out has a stride of 16, which makes its elements overlap");
}

TEST_F(Errors, CodesThatOverlapTheirScales) {
  a.scales.data = static_cast<char*>(a.data.data) + 112;
  expect_failure(ragtile_quantize(&values.view, &a, nullptr, nullptr), RAGTILE_INVALID_VALUE,
                 "overlaps");
}

TEST_F(Errors, NoneForScalesPackedAfterEachRowsCodes) {
  const Buffer packed{{}, RAGTILE_DTYPE_UINT8, {4, 48}};
  a.data.data = packed.view.data;
  a.data.strides[0] = 48;
  a.scales.data = static_cast<char*>(packed.view.data) + 32;
  a.scales.strides[0] = 12;
  EXPECT_EQ(ragtile_quantize(&values.view, &a, nullptr, nullptr), RAGTILE_OK);
}

TEST_F(Errors, StraightAndTransposedResultsThatOverlap) {
  const Buffer square{{}, RAGTILE_DTYPE_FLOAT32, {32, 32}};
  const Buffer straight{{}, RAGTILE_DTYPE_FLOAT8_E4M3, {32, 32}};
  const Buffer transposed{{}, RAGTILE_DTYPE_FLOAT8_E4M3, {32, 32}};
  const Quantized first{RAGTILE_FORMAT_FP8_128X128, straight.view, block_scale.view};
  const Quantized second{RAGTILE_FORMAT_FP8_128X128, transposed.view, block_scale.view};
  expect_failure(
      ragtile_quantize_both_ways(&square.view, nullptr, &first, &second, nullptr, nullptr),
      RAGTILE_INVALID_VALUE, "overlaps");
}

class GlobalScaleErrors : public Errors {
 protected:
  Buffer nibbles{{}, RAGTILE_DTYPE_UINT8, {4, 16}};
  Buffer microscales{{}, RAGTILE_DTYPE_FLOAT8_E4M3, {4, 2}};
  Quantized nvfp4{RAGTILE_FORMAT_NVFP4, nibbles.view, microscales.view, row_scales.view};
};

TEST_F(GlobalScaleErrors, NoneForOneInEachRow) {
  EXPECT_EQ(ragtile_dequantize(&nvfp4, &values.view, nullptr), RAGTILE_OK);
}

TEST_F(GlobalScaleErrors, WrongShape) {
  const auto expect_refused = [&](const Tensor& global_scale, const char* message) {
    nvfp4.global_scale = global_scale;
    expect_failure(ragtile_dequantize(&nvfp4, &values.view, nullptr), RAGTILE_INVALID_VALUE,
                   message);
  };
  void* const memory = row_scales.view.data;
  expect_refused(tensor(memory, RAGTILE_DTYPE_FLOAT32, {1, 4}),
                 "q.global_scale has shape [1, 4]; it must be [4, 1]");
  expect_refused(tensor(memory, RAGTILE_DTYPE_FLOAT32, {3, 1}),
                 "q.global_scale has shape [3, 1]; it must be [4, 1]");
  expect_refused(tensor(memory, RAGTILE_DTYPE_FLOAT32, {1, 4, 1}),
                 "q.global_scale has shape [1, 4, 1]; it must be [4, 1]");
  expect_refused(tensor(memory, RAGTILE_DTYPE_FLOAT32, {4}), "q.global_scale has shape [4]");
}

TEST_F(GlobalScaleErrors, QuantizeTakesNoneForEachRow) {
  for (const bool finds : {false, true}) {
    const QuantizeOptions options{.find_global_scale = finds};
    expect_failure(ragtile_quantize(&values.view, &nvfp4, &options, nullptr), RAGTILE_INVALID_VALUE,
                   "out.global_scale has shape [4, 1]; it must be [] or [G]");
  }
}

TEST_F(Errors, QuantizeIntoSharedScales) {
  a.scales.strides[0] = 0;
  expect_failure(ragtile_quantize(&values.view, &a, nullptr, nullptr), RAGTILE_INVALID_VALUE,
                 "out.scales has a stride of 0");
}

TEST(Supports, AnswersForEachPairAndSaysWhyNot) {
  EXPECT_TRUE(ragtile_supports({}, RAGTILE_FORMAT_FP8_1X128, RAGTILE_FORMAT_FP8_128X128));
  EXPECT_TRUE(ragtile_supports({}, RAGTILE_FORMAT_BFLOAT16, RAGTILE_FORMAT_NVFP4));
  EXPECT_TRUE(ragtile_supports({}, RAGTILE_FORMAT_FP8_1X128, RAGTILE_FORMAT_FP8_1X128));
  EXPECT_TRUE(ragtile_supports({}, RAGTILE_FORMAT_FP8_1X128, RAGTILE_FORMAT_MXFP4));
  EXPECT_FALSE(ragtile_supports({}, RAGTILE_FORMAT_FP8_1X128, RAGTILE_FORMAT_NVFP4));
  EXPECT_FALSE(ragtile_supports({}, RAGTILE_FORMAT_NVFP4, RAGTILE_FORMAT_NVFP4));
  EXPECT_THAT(ragtile_last_error(), HasSubstr("with b in nvfp4 it must be bfloat16"));
  EXPECT_FALSE(ragtile_supports({}, RAGTILE_FORMAT_BFLOAT16, ragtile_format{}));
  EXPECT_FALSE(
      ragtile_supports({RAGTILE_DEVICE_CUDA, 99}, RAGTILE_FORMAT_BFLOAT16, RAGTILE_FORMAT_MXFP4));
  EXPECT_EQ(
      ragtile_supports({RAGTILE_DEVICE_CUDA, 0}, RAGTILE_FORMAT_BFLOAT16, RAGTILE_FORMAT_MXFP4),
      gpu_generation() >= 8);
}

TEST_F(Errors, OptionThatTheFormatLacksIsAnException) {
  EXPECT_THAT([&] { quantize(values.view, a, {.find_global_scale = true}); },
              testing::ThrowsMessage<Error>(HasSubstr("find_global_scale is set, but fp8_1x128")));
}

}  // namespace
}  // namespace ragtile
