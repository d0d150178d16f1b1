/* Quantizes two experts to NVFP4 and runs one token through both, on the CPU. */
#include <ragtile/ragtile.h>
#include <stdio.h>
#include <stdlib.h>

enum { E = 2, H = 64, I = 32, TOP_K = 2 };

static void check(ragtile_status status) {
  if (status == RAGTILE_OK) return;
  fprintf(stderr, "%s\n", ragtile_last_error());
  exit(1);
}

static ragtile_tensor matrix(void* data, ragtile_dtype dtype, int64_t rows, int64_t columns) {
  return (ragtile_tensor){data, dtype, .rank = 2, {rows, columns}, {columns, 1}};
}

static ragtile_tensor stack(void* data, ragtile_dtype dtype, int64_t n, int64_t k) {
  return (ragtile_tensor){data, dtype, .rank = 3, {E, n, k}, {n * k, k, 1}};
}

/* Every weight of expert e is (e + 1) / k. */
static ragtile_quantized experts(int n, int k) {
  float values[E * 2 * I * H];
  for (int i = 0; i < E * n * k; ++i) values[i] = (float)(i / (n * k) + 1) / k;
  const ragtile_tensor x = stack(values, RAGTILE_DTYPE_FLOAT32, n, k);
  const ragtile_quantized q = {
      .format = RAGTILE_FORMAT_NVFP4,
      .data = stack(malloc(E * n * k / 2), RAGTILE_DTYPE_UINT8, n, k / 2),
      .scales = stack(malloc(E * n * k / 16), RAGTILE_DTYPE_FLOAT8_E4M3, n, k / 16),
      .global_scale = {calloc(E, sizeof(float)), RAGTILE_DTYPE_FLOAT32, .rank = 1, {E}, {1}}};
  check(ragtile_quantize(&x, &q, NULL, NULL));
  return q;
}

int main(void) {
  float token[H], result[H], shares[TOP_K] = {0.75F, 0.25F};
  int32_t choices[TOP_K] = {0, 1};
  for (int i = 0; i < H; ++i) token[i] = 1;
  const ragtile_quantized gate_up = experts(2 * I, H), down = experts(H, I);
  const ragtile_tensor hidden = matrix(token, RAGTILE_DTYPE_FLOAT32, 1, H),
                       ids = matrix(choices, RAGTILE_DTYPE_INT32, 1, TOP_K),
                       weights = matrix(shares, RAGTILE_DTYPE_FLOAT32, 1, TOP_K),
                       out = matrix(result, RAGTILE_DTYPE_FLOAT32, 1, H);
  const ragtile_moe_options options = {.gating = {.activation = RAGTILE_ACTIVATION_RELU2}};

  size_t bytes;
  check(ragtile_moe_workspace_size(&hidden, &gate_up, &down, &ids, &options, &bytes));
  void* workspace = malloc(bytes);
  check(ragtile_moe(&hidden, &gate_up, &down, &ids, &weights, &out, workspace, bytes, &options,
                    NULL));
  printf("The layer gives %g.\n", result[0]);
  return result[0] == 0.75F * 1 + 0.25F * 16 ? 0 : 1; /* Expert e gives (e + 1)^4. */
}
