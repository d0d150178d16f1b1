// The layout of the public structs and the values of the constants. Programs that were compiled
// against an earlier release rely on them, so none of these may change.
#include <ragtile/ragtile.h>

#include <cstddef>

#define FROZEN_SIZE(type, bytes) static_assert(sizeof(type) == (bytes))
#define FROZEN_FIELD(type, field, offset, bytes) \
  static_assert(offsetof(type, field) == (offset) && sizeof(type::field) == (bytes))

FROZEN_SIZE(ragtile_device, 8);
FROZEN_FIELD(ragtile_device, type, 0, 4);
FROZEN_FIELD(ragtile_device, index, 4, 4);

FROZEN_SIZE(ragtile_tensor, 72);
FROZEN_FIELD(ragtile_tensor, data, 0, 8);
FROZEN_FIELD(ragtile_tensor, dtype, 8, 4);
FROZEN_FIELD(ragtile_tensor, device, 12, 8);
FROZEN_FIELD(ragtile_tensor, rank, 20, 4);
FROZEN_FIELD(ragtile_tensor, shape, 24, 24);
FROZEN_FIELD(ragtile_tensor, strides, 48, 24);

FROZEN_SIZE(ragtile_quantized, 240);
FROZEN_FIELD(ragtile_quantized, format, 0, 4);
FROZEN_FIELD(ragtile_quantized, data, 8, 72);
FROZEN_FIELD(ragtile_quantized, scales, 80, 72);
FROZEN_FIELD(ragtile_quantized, global_scale, 152, 72);
FROZEN_FIELD(ragtile_quantized, scale_layout, 224, 4);
FROZEN_FIELD(ragtile_quantized, nibble_order, 228, 4);
FROZEN_FIELD(ragtile_quantized, columns, 232, 8);

FROZEN_SIZE(ragtile_quantize_options, 3);
FROZEN_FIELD(ragtile_quantize_options, pow2_scales, 0, 1);
FROZEN_FIELD(ragtile_quantize_options, find_global_scale, 1, 1);
FROZEN_FIELD(ragtile_quantize_options, zero_extend, 2, 1);

FROZEN_SIZE(ragtile_gemm_options, 80);
FROZEN_FIELD(ragtile_gemm_options, bias, 0, 72);
FROZEN_FIELD(ragtile_gemm_options, keep_tail, 72, 1);
FROZEN_FIELD(ragtile_gemm_options, validate, 73, 1);
FROZEN_FIELD(ragtile_gemm_options, max_sms, 76, 4);

FROZEN_SIZE(ragtile_weight_gradient_options, 8);
FROZEN_FIELD(ragtile_weight_gradient_options, accumulate, 0, 1);
FROZEN_FIELD(ragtile_weight_gradient_options, validate, 1, 1);
FROZEN_FIELD(ragtile_weight_gradient_options, max_sms, 4, 4);

FROZEN_SIZE(ragtile_gating, 16);
FROZEN_FIELD(ragtile_gating, activation, 0, 4);
FROZEN_FIELD(ragtile_gating, clamp, 4, 4);
FROZEN_FIELD(ragtile_gating, up_offset, 8, 4);
FROZEN_FIELD(ragtile_gating, interleaved, 12, 1);

FROZEN_SIZE(ragtile_moe_options, 168);
FROZEN_FIELD(ragtile_moe_options, gating, 0, 16);
FROZEN_FIELD(ragtile_moe_options, gate_up_bias, 16, 72);
FROZEN_FIELD(ragtile_moe_options, down_bias, 88, 72);
FROZEN_FIELD(ragtile_moe_options, max_sms, 160, 4);

// A struct that starts with its size may grow, but only at its end.
FROZEN_FIELD(ragtile_quantize_ex_options, size, 0, 8);
FROZEN_FIELD(ragtile_quantize_ex_options, base, 8, 3);
FROZEN_FIELD(ragtile_quantize_ex_options, method, 12, 4);
FROZEN_FIELD(ragtile_quantize_ex_options, importance, 16, 72);

FROZEN_FIELD(ragtile_moe_ex_options, size, 0, 8);
FROZEN_FIELD(ragtile_moe_ex_options, base, 8, 168);
FROZEN_FIELD(ragtile_moe_ex_options, activation_format, 176, 4);
FROZEN_FIELD(ragtile_moe_ex_options, ungated, 180, 1);
FROZEN_FIELD(ragtile_moe_ex_options, hidden_scales, 184, 72);
FROZEN_FIELD(ragtile_moe_ex_options, expert_map, 256, 72);
FROZEN_FIELD(ragtile_moe_ex_options, keep_tail, 328, 1);
FROZEN_FIELD(ragtile_moe_ex_options, routing, 336, 72);
FROZEN_FIELD(ragtile_moe_ex_options, preactivations, 408, 72);
FROZEN_FIELD(ragtile_moe_ex_options, is_sorted, 480, 1);

FROZEN_FIELD(ragtile_moe_gradients, size, 0, 8);
FROZEN_FIELD(ragtile_moe_gradients, hidden, 8, 72);
FROZEN_FIELD(ragtile_moe_gradients, topk_weights, 80, 72);
FROZEN_FIELD(ragtile_moe_gradients, gate_up, 152, 72);
FROZEN_FIELD(ragtile_moe_gradients, down, 224, 72);
FROZEN_FIELD(ragtile_moe_gradients, gate_up_bias, 296, 72);
FROZEN_FIELD(ragtile_moe_gradients, down_bias, 368, 72);
FROZEN_FIELD(ragtile_moe_gradients, accumulate_gate_up, 440, 1);
FROZEN_FIELD(ragtile_moe_gradients, accumulate_down, 441, 1);

static_assert(RAGTILE_OK == 0 && RAGTILE_INVALID_VALUE == 1 && RAGTILE_INVALID_DTYPE == 2 &&
              RAGTILE_INVALID_LAYOUT == 3 && RAGTILE_UNSUPPORTED == 4 &&
              RAGTILE_RUNTIME_ERROR == 5);
static_assert(RAGTILE_DTYPE_NONE == 0 && RAGTILE_DTYPE_BFLOAT16 == 1 &&
              RAGTILE_DTYPE_FLOAT16 == 2 && RAGTILE_DTYPE_FLOAT32 == 3 &&
              RAGTILE_DTYPE_FLOAT8_E4M3 == 4 && RAGTILE_DTYPE_FLOAT8_E8M0 == 5 &&
              RAGTILE_DTYPE_UINT8 == 6 && RAGTILE_DTYPE_INT32 == 7 && RAGTILE_DTYPE_INT64 == 8);
static_assert(RAGTILE_DEVICE_CPU == 0 && RAGTILE_DEVICE_CUDA == 1);
static_assert(RAGTILE_FORMAT_FP8_1X128 == 1 && RAGTILE_FORMAT_FP8_128X128 == 2 &&
              RAGTILE_FORMAT_MXFP8 == 3 && RAGTILE_FORMAT_MXFP4 == 4 && RAGTILE_FORMAT_NVFP4 == 5 &&
              RAGTILE_FORMAT_BFLOAT16 == 6);
static_assert(RAGTILE_SCALES_ROW_MAJOR == 0 && RAGTILE_SCALES_SWIZZLED == 1);
static_assert(RAGTILE_NIBBLES_LOW_FIRST == 0 && RAGTILE_NIBBLES_HIGH_FIRST == 1);
static_assert(RAGTILE_QUANTIZE_NEAREST == 0 && RAGTILE_QUANTIZE_SEARCH == 1);
static_assert(RAGTILE_ACTIVATION_SILU == 0 && RAGTILE_ACTIVATION_GELU == 1 &&
              RAGTILE_ACTIVATION_GELU_TANH == 2 && RAGTILE_ACTIVATION_QUICK_GELU == 3 &&
              RAGTILE_ACTIVATION_RELU2 == 4);
