/* Quantizes one block to MXFP4 through the C interface. */
#include <ragtile/ragtile.h>
#include <stdio.h>

static ragtile_tensor row(void* data, ragtile_dtype dtype, int64_t columns) {
  return (ragtile_tensor){
      .data = data, .dtype = dtype, .rank = 2, .shape = {1, columns}, .strides = {columns, 1}};
}

int main(void) {
  float values[32] = {7, 1};
  uint8_t codes[16];
  uint8_t scale;
  const ragtile_tensor x = row(values, RAGTILE_DTYPE_FLOAT32, 32);
  const ragtile_quantized q = {.format = RAGTILE_FORMAT_MXFP4,
                               .data = row(codes, RAGTILE_DTYPE_UINT8, 16),
                               .scales = row(&scale, RAGTILE_DTYPE_FLOAT8_E8M0, 1)};
  if (ragtile_quantize(&x, &q, NULL, NULL) != RAGTILE_OK) {
    fprintf(stderr, "%s\n", ragtile_last_error());
    return 1;
  }
  printf("ragtile %s: scale %02X, first byte %02X\n", ragtile_version(), scale, codes[0]);
  return scale == 0x80 && codes[0] == 0x16 ? 0 : 1;
}
