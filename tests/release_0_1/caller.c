/* Calls every function of release 0.1 on the CPU, with 0.1's structs, and checks the results. */
#include <math.h>
#include <ragtile/ragtile.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define CHECK_OK(call) CHECK((call) == RAGTILE_OK)
#define FENCED(value) ((const __typeof__(value)*)fenced_copy(&(value), sizeof(value)))

enum { kGroups = 2, kRows = 6, kN = 16, kK = 32 };

static int32_t group_ends[kGroups] = {2, 5}; /* The last row belongs to no group. */

static void check(bool holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "caller.c:%d: %s failed; last error: %s\n", line, condition,
          ragtile_last_error());
  exit(1);
}

/* Copies a struct to the end of a read-only page. The next page is unreadable, so a library that
 * takes the struct to be larger than it was in 0.1 crashes. */
static const void* fenced_copy(const void* value, size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED);
  const void* copy = memcpy(pages + page - size, value, size);
  CHECK(mprotect(pages, page, PROT_READ) == 0 && mprotect(pages + page, page, PROT_NONE) == 0);
  return copy;
}

/* A contiguous tensor. Sizes of zero at the front lower its rank. */
static ragtile_tensor view(void* data, ragtile_dtype dtype, int groups, int rows, int columns) {
  const int64_t shape[] = {groups, rows, columns};
  const int64_t strides[] = {rows * columns, columns, 1};
  ragtile_tensor tensor = {.data = data, .dtype = dtype, .rank = groups ? 3 : rows ? 2 : 1};
  memcpy(tensor.shape, shape + 3 - tensor.rank, (size_t)tensor.rank * sizeof(int64_t));
  memcpy(tensor.strides, strides + 3 - tensor.rank, (size_t)tensor.rank * sizeof(int64_t));
  return tensor;
}

/* The program is short, so it frees nothing. */
static ragtile_tensor zeros(ragtile_dtype dtype, int groups, int rows, int columns) {
  const int count = (groups ? groups : 1) * (rows ? rows : 1) * columns;
  return view(calloc((size_t)count, sizeof(float)), dtype, groups, rows, columns);
}

/* Integers from -3 to 3, which every format holds exactly under a power-of-two scale. */
static ragtile_tensor integers(int groups, int rows, int columns) {
  static uint32_t state = 1;
  const ragtile_tensor tensor = zeros(RAGTILE_DTYPE_FLOAT32, groups, rows, columns);
  for (int index = 0; index < (groups ? groups : 1) * rows * columns; ++index) {
    state = state * 1664525 + 1013904223;
    ((float*)tensor.data)[index] = (float)((state >> 16) % 7) - 3;
  }
  return tensor;
}

/* Rows are counted through all matrices of a stack. */
static float at(ragtile_tensor tensor, int row, int column) {
  return ((const float*)tensor.data)[row * tensor.shape[tensor.rank - 1] + column];
}

static float dot(ragtile_tensor a, int a_row, ragtile_tensor b, int b_row) {
  float sum = 0;
  for (int k = 0; k < a.shape[a.rank - 1]; ++k) sum += at(a, a_row, k) * at(b, b_row, k);
  return sum;
}

static int group_of(int row) { return (row >= group_ends[0]) + (row >= group_ends[1]); }

static ragtile_tensor offsets(void) { return view(group_ends, RAGTILE_DTYPE_INT32, 0, 0, kGroups); }

/* Room for at most 128 rows and 128 columns, with row-major scales. */
static ragtile_quantized allocate(ragtile_format format, int groups, int rows, int columns) {
  const bool is_fp4 = format == RAGTILE_FORMAT_MXFP4 || format == RAGTILE_FORMAT_NVFP4;
  ragtile_quantized q = {.format = format};
  q.data = is_fp4 ? zeros(RAGTILE_DTYPE_UINT8, groups, rows, columns / 2)
                  : zeros(RAGTILE_DTYPE_FLOAT8_E4M3, groups, rows, columns);
  if (format == RAGTILE_FORMAT_NVFP4) {
    q.scales = zeros(RAGTILE_DTYPE_FLOAT8_E4M3, groups, rows, columns / 16);
    q.global_scale = zeros(RAGTILE_DTYPE_FLOAT32, 0, 0, 1);
  } else if (format == RAGTILE_FORMAT_MXFP8 || format == RAGTILE_FORMAT_MXFP4) {
    q.scales = zeros(RAGTILE_DTYPE_FLOAT8_E8M0, groups, rows, columns / 32);
  } else {
    q.scales =
        zeros(RAGTILE_DTYPE_FLOAT32, groups, format == RAGTILE_FORMAT_FP8_1X128 ? rows : 1, 1);
  }
  return q;
}

static ragtile_quantized quantized(ragtile_tensor x, ragtile_format format) {
  const int groups = x.rank == 3 ? (int)x.shape[0] : 0;
  const ragtile_quantized q =
      allocate(format, groups, (int)x.shape[x.rank - 2], (int)x.shape[x.rank - 1]);
  const ragtile_quantize_options options = {.pow2_scales = format <= RAGTILE_FORMAT_FP8_128X128};
  CHECK_OK(ragtile_quantize(FENCED(x), FENCED(q), FENCED(options), NULL));
  return q;
}

static void check_descriptions(void) {
  int major = -1, minor = -1, patch = -1;
  CHECK(sscanf(ragtile_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
  CHECK(major > 0 || minor >= 1);
  const char* set = ragtile_cpu_instruction_set();
  CHECK(!strcmp(set, "avx512") || !strcmp(set, "avx2") || !strcmp(set, "baseline"));
  const char* architectures = ragtile_cuda_architectures();
  CHECK(strspn(architectures, "0123456789 ") == strlen(architectures));
}

static void check_round_trips(void) {
  const ragtile_tensor x = integers(kGroups, kN, kK);
  for (ragtile_format format = RAGTILE_FORMAT_FP8_1X128; format <= RAGTILE_FORMAT_MXFP4; ++format) {
    const ragtile_quantized q = quantized(x, format);
    const ragtile_tensor out = zeros(RAGTILE_DTYPE_FLOAT32, kGroups, kN, kK);
    CHECK_OK(ragtile_dequantize(FENCED(q), FENCED(out), NULL));
    CHECK(memcmp(out.data, x.data, sizeof(float[kGroups][kN][kK])) == 0);
  }
}

/* NVFP4 uses the remaining fields of ragtile_quantized and of its options. */
static void check_nvfp4(void) {
  float values[2][3] = {{5376, 896, -1792}, {6, 1, 3}};
  const ragtile_tensor x = view(values, RAGTILE_DTYPE_FLOAT32, 0, 2, 3);
  ragtile_quantized q = allocate(RAGTILE_FORMAT_NVFP4, 0, 2, 16);
  q.scales = zeros(RAGTILE_DTYPE_FLOAT8_E4M3, 0, 128, 4);
  q.scale_layout = RAGTILE_SCALES_SWIZZLED;
  q.nibble_order = RAGTILE_NIBBLES_HIGH_FIRST;
  q.columns = 15;
  const ragtile_quantize_options options = {.find_global_scale = true, .zero_extend = true};
  CHECK_OK(ragtile_quantize(FENCED(x), FENCED(q), FENCED(options), NULL));
  const uint8_t* codes = q.data.data;
  const uint8_t* scales = q.scales.data;
  CHECK(at(q.global_scale, 0, 0) == 2);
  CHECK(codes[0] == 0x72 && codes[1] == 0xC0 && scales[0] == 0x7E && scales[16] == 0x30);

  const ragtile_tensor out = zeros(RAGTILE_DTYPE_FLOAT32, 0, 2, 15);
  CHECK_OK(ragtile_dequantize(FENCED(q), FENCED(out), NULL));
  for (int row = 0; row < 2; ++row) {
    for (int k = 0; k < 15; ++k) CHECK(at(out, row, k) == (k < 3 ? values[row][k] : 0));
  }
}

static void check_grouped_gemm(bool keep_tail) {
  const ragtile_tensor x = integers(0, kRows, kK), weights = integers(kGroups, kN, kK);
  const ragtile_quantized a = quantized(x, RAGTILE_FORMAT_FP8_1X128);
  const ragtile_quantized b = quantized(weights, RAGTILE_FORMAT_FP8_128X128);
  const ragtile_tensor offs = offsets(), out = integers(0, kRows, kN);
  float tail[kN];
  for (int n = 0; n < kN; ++n) tail[n] = keep_tail ? at(out, kRows - 1, n) : 0;
  const ragtile_gemm_options options = {
      .bias = integers(0, kGroups, kN), .keep_tail = keep_tail, .validate = true, .max_sms = 4};
  CHECK_OK(
      ragtile_grouped_gemm(FENCED(a), FENCED(b), FENCED(offs), FENCED(out), FENCED(options), NULL));
  for (int n = 0; n < kN; ++n) {
    for (int row = 0; row < kRows - 1; ++row) {
      const int group = group_of(row);
      CHECK(at(out, row, n) == dot(x, row, weights, group * kN + n) + at(options.bias, group, n));
    }
    CHECK(at(out, kRows - 1, n) == tail[n]);
  }
}

static void check_masked_grouped_gemm(void) {
  const ragtile_tensor x = integers(kGroups, kRows, kK), weights = integers(kGroups, kN, kK);
  const ragtile_quantized a = quantized(x, RAGTILE_FORMAT_FP8_1X128);
  const ragtile_quantized b = quantized(weights, RAGTILE_FORMAT_FP8_128X128);
  int32_t live_rows[kGroups] = {4, 1};
  const ragtile_tensor counts = view(live_rows, RAGTILE_DTYPE_INT32, 0, 0, kGroups);
  const ragtile_tensor out = integers(kGroups, kRows, kN);
  const ragtile_gemm_options options = {.validate = true};
  CHECK_OK(ragtile_masked_grouped_gemm(FENCED(a), FENCED(b), FENCED(counts), FENCED(out),
                                       FENCED(options), NULL));
  for (int row = 0; row < kGroups * kRows; ++row) {
    const int group = row / kRows;
    const bool is_live = row % kRows < live_rows[group];
    for (int n = 0; n < kN; ++n) {
      CHECK(at(out, row, n) == (is_live ? dot(x, row, weights, group * kN + n) : 0));
    }
  }
}

static void check_mixed_input_gemm(void) {
  const ragtile_tensor x = integers(0, kRows, kK), weights = integers(0, kN, kK);
  const ragtile_quantized a = {.format = RAGTILE_FORMAT_BFLOAT16,
                               .data = zeros(RAGTILE_DTYPE_BFLOAT16, 0, kRows, kK)};
  const ragtile_quantized rows = quantized(x, RAGTILE_FORMAT_MXFP8);
  CHECK_OK(ragtile_dequantize(FENCED(rows), FENCED(a.data), NULL));
  const ragtile_quantized b = quantized(weights, RAGTILE_FORMAT_MXFP4);
  const ragtile_tensor out = integers(0, kRows, kN);
  const ragtile_gemm_options options = {.max_sms = 4};
  for (int with_options = 0; with_options < 2; ++with_options) {
    CHECK_OK(ragtile_gemm(FENCED(a), FENCED(b), FENCED(out), with_options ? FENCED(options) : NULL,
                          NULL));
    for (int row = 0; row < kRows; ++row) {
      for (int n = 0; n < kN; ++n) CHECK(at(out, row, n) == dot(x, row, weights, n));
    }
  }
}

/* Returns the transposed copy, in the shapes that 0.1 documents, and checks the straight one. */
static ragtile_quantized quantized_both_ways(ragtile_tensor x, ragtile_format format) {
  const int columns = (int)x.shape[1];
  const ragtile_quantized straight = allocate(RAGTILE_FORMAT_FP8_1X128, 0, kRows, columns);
  ragtile_quantized transposed = {
      .format = format,
      .data = zeros(RAGTILE_DTYPE_FLOAT8_E4M3, 0, columns, 80),
      .scales = zeros(RAGTILE_DTYPE_FLOAT32, 0, format == RAGTILE_FORMAT_FP8_1X128 ? columns : 1,
                      kRows / 128 + kGroups + 1)};
  transposed.data.shape[1] = kRows + 32 * kGroups; /* The row stride stays a multiple of 16. */
  const ragtile_tensor offs = offsets(), decoded = zeros(RAGTILE_DTYPE_FLOAT32, 0, kRows, columns);
  const ragtile_quantize_options options = {.pow2_scales = true};
  CHECK_OK(ragtile_quantize_both_ways(FENCED(x), FENCED(offs), FENCED(straight), FENCED(transposed),
                                      FENCED(options), NULL));
  CHECK_OK(ragtile_dequantize(FENCED(straight), FENCED(decoded), NULL));
  CHECK(memcmp(decoded.data, x.data, (size_t)(group_ends[1] * columns) * sizeof(float)) == 0);
  return transposed;
}

static void check_gradients(void) {
  const ragtile_tensor x = integers(0, kRows, kK), dy = integers(0, kRows, kN), offs = offsets();
  const ragtile_quantized x_copy = quantized_both_ways(x, RAGTILE_FORMAT_FP8_128X128);
  const ragtile_quantized dy_copy = quantized_both_ways(dy, RAGTILE_FORMAT_FP8_1X128);
  const ragtile_tensor wgrad = integers(kGroups, kN, kK), bias_gradient = integers(0, kGroups, kN);
  const ragtile_weight_gradient_options add = {.accumulate = true, .validate = true, .max_sms = 4};
  /* The first call overwrites the output, and the second adds to it. */
  for (int call = 0; call < 2; ++call) {
    CHECK_OK(ragtile_weight_gradient(FENCED(dy_copy), FENCED(x_copy), FENCED(offs), FENCED(wgrad),
                                     call ? FENCED(add) : NULL, NULL));
  }
  CHECK_OK(ragtile_bias_gradient(FENCED(dy), FENCED(offs), FENCED(bias_gradient), NULL));

  float expected[kGroups][kN][kK] = {0}, expected_bias[kGroups][kN] = {0};
  for (int row = 0; row < group_ends[1]; ++row) {
    for (int n = 0; n < kN; ++n) {
      expected_bias[group_of(row)][n] += at(dy, row, n);
      for (int k = 0; k < kK; ++k) expected[group_of(row)][n][k] += at(dy, row, n) * at(x, row, k);
    }
  }
  for (int group = 0; group < kGroups; ++group) {
    for (int n = 0; n < kN; ++n) {
      CHECK(at(bias_gradient, group, n) == expected_bias[group][n]);
      for (int k = 0; k < kK; ++k) CHECK(at(wgrad, group * kN + n, k) == 2 * expected[group][n][k]);
    }
  }
}

/* One expert's hidden activations for one token, with interleaved rows and quick GELU. */
static ragtile_tensor gated(ragtile_tensor hidden, int token, ragtile_tensor gate_up, int expert,
                            const ragtile_moe_options* options) {
  const ragtile_tensor result = zeros(RAGTILE_DTYPE_FLOAT32, 0, 1, kK);
  const float clamp = options->gating.clamp;
  for (int i = 0; i < kK; ++i) {
    float pair[2];
    for (int half = 0; half < 2; ++half) {
      pair[half] = dot(hidden, token, gate_up, 2 * (expert * kK + i) + half) +
                   at(options->gate_up_bias, expert, 2 * i + half);
    }
    const float gate = fminf(pair[0], clamp), up = fminf(fmaxf(pair[1], -clamp), clamp);
    ((float*)result.data)[i] = gate / (1 + expf(-1.702f * gate)) * (up + options->gating.up_offset);
  }
  return result;
}

static void check_moe(void) {
  enum { kTokens = 3, kTopK = 2 };
  int64_t ids[kTokens][kTopK] = {{0, 1}, {1, -1}, {1, 0}};
  float weights[kTokens][kTopK] = {{0.75f, 0.25f}, {1, 9}, {0.5f, 2}};
  const ragtile_tensor topk_ids = view(ids, RAGTILE_DTYPE_INT64, 0, kTokens, kTopK);
  const ragtile_tensor topk_weights = view(weights, RAGTILE_DTYPE_FLOAT32, 0, kTokens, kTopK);
  const ragtile_tensor hidden = integers(0, kTokens, kK), out = integers(0, kTokens, kK);
  const ragtile_tensor gate_up = integers(kGroups, 2 * kK, kK), down = integers(kGroups, kK, kK);
  const ragtile_quantized first = quantized(gate_up, RAGTILE_FORMAT_MXFP4);
  const ragtile_quantized second = quantized(down, RAGTILE_FORMAT_MXFP4);
  const ragtile_moe_options options = {.gating = {.activation = RAGTILE_ACTIVATION_QUICK_GELU,
                                                  .clamp = 1.5f,
                                                  .up_offset = 1,
                                                  .interleaved = true},
                                       .gate_up_bias = integers(0, kGroups, 2 * kK),
                                       .down_bias = integers(0, kGroups, kK),
                                       .max_sms = 4};
  size_t bytes = 0;
  CHECK_OK(ragtile_moe_workspace_size(FENCED(hidden), FENCED(first), FENCED(second),
                                      FENCED(topk_ids), FENCED(options), &bytes));
  CHECK_OK(ragtile_moe(FENCED(hidden), FENCED(first), FENCED(second), FENCED(topk_ids),
                       FENCED(topk_weights), FENCED(out), malloc(bytes), bytes, FENCED(options),
                       NULL));

  for (int token = 0; token < kTokens; ++token) {
    float expected[kK] = {0}, squared_error = 0, squared_norm = 0;
    for (int slot = 0; slot < kTopK; ++slot) {
      const int expert = (int)ids[token][slot];
      if (expert < 0) continue;
      const ragtile_tensor row = gated(hidden, token, gate_up, expert, &options);
      for (int h = 0; h < kK; ++h) {
        const float value = dot(row, 0, down, expert * kK + h) + at(options.down_bias, expert, h);
        expected[h] += weights[token][slot] * value;
      }
    }
    for (int h = 0; h < kK; ++h) {
      squared_error += powf(at(out, token, h) - expected[h], 2);
      squared_norm += powf(expected[h], 2);
    }
    CHECK(sqrtf(squared_error / squared_norm) < 0.01f); /* The layer rounds to BF16 twice. */
  }
}

static void check_statuses(void) {
  const ragtile_quantized a = quantized(integers(0, kRows, kK), RAGTILE_FORMAT_FP8_1X128);
  const ragtile_quantized b = quantized(integers(0, kN, kK), RAGTILE_FORMAT_FP8_128X128);
  const ragtile_tensor out = zeros(RAGTILE_DTYPE_FLOAT32, 0, kRows, kN);
  const ragtile_tensor narrow = zeros(RAGTILE_DTYPE_FLOAT32, 0, kRows, kN - 1);
  const ragtile_tensor integral = zeros(RAGTILE_DTYPE_INT32, 0, kRows, kN);
  ragtile_quantized misaligned = a;
  misaligned.data.data = (char*)a.data.data + 1;
  CHECK(ragtile_gemm(&a, &b, &narrow, NULL, NULL) == RAGTILE_INVALID_VALUE);
  CHECK(strstr(ragtile_last_error(), "out") != NULL);
  CHECK(ragtile_gemm(&a, &b, &integral, NULL, NULL) == RAGTILE_INVALID_DTYPE);
  CHECK(ragtile_gemm(&misaligned, &b, &out, NULL, NULL) == RAGTILE_INVALID_LAYOUT);
}

int main(void) {
  check_descriptions();
  check_round_trips();
  check_nvfp4();
  check_grouped_gemm(false);
  check_grouped_gemm(true);
  check_masked_grouped_gemm();
  check_mixed_input_gemm();
  check_gradients();
  check_moe();
  check_statuses();
  printf("A program linked against ragtile 0.1 runs on ragtile %s.\n", ragtile_version());
  return 0;
}
