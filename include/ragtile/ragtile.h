/* The C interface of ragtile. docs/c-interface.md is the guide; docs/formats.md defines the
 * formats.
 *
 * Zero-initialize every struct: zero is each field's default. A release may append fields, so
 * compile against the header of the library that you link.
 *
 * A call runs on the device of its tensors. On a GPU it is queued on `stream`, a cudaStream_t; on
 * the CPU it ignores `stream` and returns when done. Calls are thread-safe. */
#ifndef RAGTILE_RAGTILE_H
#define RAGTILE_RAGTILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RAGTILE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

#define RAGTILE_MAX_RANK 3
#define RAGTILE_MAX_GROUPS (1 << 20)
#define RAGTILE_MAX_ROWS INT32_MAX
#define RAGTILE_MAX_COLUMNS (1 << 30)
#define RAGTILE_MAX_ELEMENTS ((int64_t)1 << 40)
#define RAGTILE_MAX_ADAPTER_RANK 4096
#define RAGTILE_MAX_NORM_COLUMNS 16384
#define RAGTILE_MAX_ROUTER_EXPERTS 1024
#define RAGTILE_MAX_ROUTER_GROUPS 32

typedef enum ragtile_status {
  RAGTILE_OK = 0,
  RAGTILE_INVALID_VALUE = 1, /* a shape, stride, device, option or offset breaks a rule */
  RAGTILE_INVALID_DTYPE = 2,
  RAGTILE_INVALID_LAYOUT = 3, /* an operand's rows are not contiguous and 16-byte aligned */
  RAGTILE_UNSUPPORTED = 4,    /* this build, driver or GPU cannot run the call */
  RAGTILE_RUNTIME_ERROR = 5,  /* CUDA or the host failed */
} ragtile_status;

typedef enum ragtile_dtype {
  RAGTILE_DTYPE_NONE = 0, /* marks an optional tensor as absent */
  RAGTILE_DTYPE_BFLOAT16 = 1,
  RAGTILE_DTYPE_FLOAT16 = 2,
  RAGTILE_DTYPE_FLOAT32 = 3,
  RAGTILE_DTYPE_FLOAT8_E4M3 = 4,
  RAGTILE_DTYPE_FLOAT8_E8M0 = 5,
  RAGTILE_DTYPE_UINT8 = 6,
  RAGTILE_DTYPE_INT32 = 7,
  RAGTILE_DTYPE_INT64 = 8,
} ragtile_dtype;

typedef enum ragtile_device_type {
  RAGTILE_DEVICE_CPU = 0,
  RAGTILE_DEVICE_CUDA = 1,
} ragtile_device_type;

typedef struct ragtile_device {
  ragtile_device_type type;
  int32_t index; /* the CUDA ordinal */
} ragtile_device;

/* A view of memory that the caller owns. Strides count elements. */
typedef struct ragtile_tensor {
  void* data;
  ragtile_dtype dtype;
  ragtile_device device;
  int32_t rank;
  int64_t shape[RAGTILE_MAX_RANK];
  int64_t strides[RAGTILE_MAX_RANK];
} ragtile_tensor;

typedef enum ragtile_format {
  RAGTILE_FORMAT_FP8_1X128 = 1,
  RAGTILE_FORMAT_FP8_128X128 = 2,
  RAGTILE_FORMAT_MXFP8 = 3,
  RAGTILE_FORMAT_MXFP4 = 4,
  RAGTILE_FORMAT_NVFP4 = 5,
  RAGTILE_FORMAT_BFLOAT16 = 6, /* plain `data` and no scales; only for a product's operands */
  RAGTILE_FORMAT_INT4_G32 = 7,
  RAGTILE_FORMAT_INT4_G64 = 8,
  RAGTILE_FORMAT_INT4_G128 = 9,
  /* Only as an activation_format and for ragtile_supports. Such rows are given as FP8_1X128, with a
   * stride of 0 between the scales of a row. */
  RAGTILE_FORMAT_FP8_PER_TOKEN = 10,
} ragtile_format;

typedef enum ragtile_scale_layout {
  RAGTILE_SCALES_ROW_MAJOR = 0,
  RAGTILE_SCALES_SWIZZLED = 1,
} ragtile_scale_layout;

typedef enum ragtile_nibble_order {
  RAGTILE_NIBBLES_LOW_FIRST = 0,
  RAGTILE_NIBBLES_HIGH_FIRST = 1,
} ragtile_nibble_order;

/* A quantized matrix [R, K], or a stack of them [G, R, K]. */
typedef struct ragtile_quantized {
  ragtile_format format;
  ragtile_tensor data;
  ragtile_tensor scales;
  ragtile_tensor global_scale; /* NVFP4 only: FLOAT32, one value, [G], or [R, 1] or [G, R, 1] */
  ragtile_scale_layout scale_layout;
  ragtile_nibble_order nibble_order;
  int64_t columns; /* K, needed when 4-bit data ends in half a byte; 0 means all of `data` */
  /* INT4 only, and optional: UINT8, with the shape of `scales`. Without it, each is 8. */
  ragtile_tensor zero_points;
} ragtile_quantized;

typedef enum ragtile_quantize_method {
  RAGTILE_QUANTIZE_NEAREST = 0, /* each block's scale follows from its amax */
  RAGTILE_QUANTIZE_SEARCH = 1,  /* 4-bit formats: the nearby scale with the least squared error */
} ragtile_quantize_method;

typedef struct ragtile_quantize_options {
  bool pow2_scales; /* block FP8: round each scale up to a power of two */
  /* NVFP4: find and write each matrix's global scale. Otherwise only those that are 0 are found. */
  bool find_global_scale;
  bool zero_extend; /* allow more rows and columns than `x` has, as if zeros followed it */
  ragtile_quantize_method method;
  /* Optional, for a search: FLOAT32 [K] or [G, K], the weight of each column's squared error.
   * The values must be finite and not negative. Only a call on the CPU checks that. */
  ragtile_tensor importance;
  /* NVFP4: only read `global_scale`, which saves a GPU one launch. A 0 then gives NaN. */
  bool keep_global_scale;
} ragtile_quantize_options;

typedef struct ragtile_gemm_options {
  ragtile_tensor bias; /* optional, [G, N] */
  bool keep_tail;      /* do not write zeros to the rows that belong to no group */
  bool validate;       /* GPU: wait for `stream` and check the groups on the host */
  int32_t max_sms;     /* GPU: use at most this many multiprocessors; 0 means all */
} ragtile_gemm_options;

typedef struct ragtile_weight_gradient_options {
  bool accumulate; /* add to `out`, which must be FLOAT32 */
  bool validate;   /* these two as in ragtile_gemm_options */
  int32_t max_sms;
} ragtile_weight_gradient_options;

/* What a call may first do to its BFLOAT16 rows x, [T, K]: s = x + residual, rounded to BFLOAT16,
 * and then s / sqrt(mean(s^2) + eps) * weight, rounded again. */
typedef struct ragtile_norm {
  ragtile_tensor weight; /* [K], of any float type; without it there is no norm */
  float eps;
  ragtile_tensor residual; /* optional, as x */
  ragtile_tensor sum;      /* gets s, if there is a residual */
} ragtile_norm;

typedef struct ragtile_linear_options {
  ragtile_tensor bias;              /* optional, [N] */
  ragtile_format activation_format; /* as in ragtile_moe_options */
  ragtile_norm norm;
} ragtile_linear_options;

typedef enum ragtile_scoring {
  RAGTILE_SCORING_SOFTMAX = 0,
  RAGTILE_SCORING_SIGMOID = 1,
} ragtile_scoring;

typedef struct ragtile_route_options {
  ragtile_tensor bias; /* optional, [E]: added to the logits */
  ragtile_scoring scoring;
  bool keep_scores;           /* do not divide the chosen scores by their sum */
  ragtile_tensor choice_bias; /* optional, [E]: added to the scores for the choice alone */
  /* The experts form `groups` equal ranges, and only those in the best `top_groups` are chosen. A
   * group counts as the sum of its two best. 0 means 1. */
  int32_t groups;
  int32_t top_groups;
  float scale; /* multiplies the weights; 0 means 1 */
  ragtile_norm norm;
  ragtile_quantized normalized; /* with a norm, gets its result, in BFLOAT16 or FP8_1X128 */
} ragtile_route_options;

typedef enum ragtile_activation {
  RAGTILE_ACTIVATION_SILU = 0,
  RAGTILE_ACTIVATION_GELU = 1,
  RAGTILE_ACTIVATION_GELU_TANH = 2,
  RAGTILE_ACTIVATION_QUICK_GELU = 3, /* x * sigmoid(1.702 x) */
  RAGTILE_ACTIVATION_RELU2 = 4,      /* max(x, 0)^2 */
} ragtile_activation;

/* activation(min(gate, clamp)) * (min(max(up, -clamp), clamp) + up_offset) */
typedef struct ragtile_gating {
  ragtile_activation activation;
  float clamp; /* 0 means none */
  float up_offset;
  bool interleaved; /* gate and up rows alternate; otherwise the gate rows come first */
} ragtile_gating;

/* Adds b a to each matrix of a stack [E, N, K]. Both are floats, and are multiplied in BF16. */
typedef struct ragtile_adapter {
  ragtile_tensor a; /* [E, r, K] */
  ragtile_tensor b; /* [E, N, r] */
} ragtile_adapter;

typedef struct ragtile_moe_options {
  ragtile_gating gating;
  ragtile_tensor gate_up_bias; /* optional, [E, 2 I] */
  ragtile_tensor down_bias;    /* optional, [E, H] */
  int32_t max_sms;             /* for each GEMM, as in ragtile_gemm_options */
  /* FP8_PER_TOKEN suits all 4-bit weights, and FP8_1X128 MXFP4 too. 0 lets the weights choose. */
  ragtile_format activation_format;
  /* The experts have no up rows: gate_up is [E, I, H], and the gating is its activation alone. */
  bool ungated;
  /* Optional, FLOAT32. `hidden` is then the data of FP8_1X128, with contiguous, 16-byte aligned
   * rows, and these are its scales. */
  ragtile_tensor hidden_scales;
  /* Optional, INT32, not for ragtile_masked_moe. Id i stands for expert expert_map[i]. An id
   * outside the map adds nothing, and nor does an entry outside [0, E). */
  ragtile_tensor expert_map;
  bool keep_tail; /* only for ragtile_masked_moe: do not write zeros to the rows past a count */
  /* Optional, not for ragtile_masked_moe: what ragtile_moe saves for ragtile_moe_backward. Both
   * are contiguous, and must reach it unchanged. Slots with no expert leave parts unwritten. */
  ragtile_tensor routing;        /* INT32 [E + 2 T k] */
  ragtile_tensor preactivations; /* BFLOAT16 [T k, rows of gate_up], 16-byte aligned */
  bool is_sorted; /* `routing` is as an earlier call left it, so the ids are not read */
  /* Optional, and only without `routing` and not for ragtile_masked_moe: an expert that every token
   * takes too, with the same gating. Its weights are [2 I, H] and [H, I], with an I of their own.
   */
  ragtile_quantized shared_gate_up;
  ragtile_quantized shared_down;
  ragtile_tensor shared_weights;   /* optional, [T]: multiplies its result */
  ragtile_adapter gate_up_adapter; /* these two are optional, and not for ragtile_masked_moe */
  ragtile_adapter down_adapter;
} ragtile_moe_options;

/* Each has the shape of its tensor. An absent one is not computed. */
typedef struct ragtile_moe_gradients {
  ragtile_tensor hidden;
  ragtile_tensor topk_weights;
  ragtile_tensor gate_up; /* these two are contiguous */
  ragtile_tensor down;
  ragtile_tensor gate_up_bias; /* these two are FLOAT32 */
  ragtile_tensor down_bias;
  bool accumulate_gate_up; /* add to that gradient, which must be FLOAT32 */
  bool accumulate_down;
  ragtile_adapter gate_up_adapter;
  ragtile_adapter down_adapter;
} ragtile_moe_gradients;

/* In each call `options` may be NULL. No output may overlap an input or another output. */

/* Fills the data and scales of `out` from `x`, which is BFLOAT16, FLOAT16 or FLOAT32.
 * Each block needs a scale of its own, or in FP8_1X128 each row. A global scale must be one value
 * or [G]. INT4 gets BFLOAT16 scales, and is symmetric unless `out` has zero points to fill. */
RAGTILE_API ragtile_status ragtile_quantize(const ragtile_tensor* x, const ragtile_quantized* out,
                                            const ragtile_quantize_options* options, void* stream);

RAGTILE_API ragtile_status ragtile_dequantize(const ragtile_quantized* q, const ragtile_tensor* out,
                                              void* stream);

/* out[offs[g-1]:offs[g]] = a[offs[g-1]:offs[g]] * b[g]^T.
 * a: [M, K]; b: [G, N, K]; offs: INT32 [G]; out: contiguous [M, N].
 * Either a is FP8_1X128, and b is FP8_128X128, FP8_1X128 or MXFP4; or a is BFLOAT16, and b is
 * BFLOAT16, MXFP8, MXFP4, NVFP4 or INT4. Scales for each channel or tensor are FP8_1X128 scales
 * with strides of 0. Each row of `a.data` and `b.data` must be contiguous and start on a multiple
 * of 16 bytes. */
RAGTILE_API ragtile_status ragtile_grouped_gemm(const ragtile_quantized* a,
                                                const ragtile_quantized* b,
                                                const ragtile_tensor* offs,
                                                const ragtile_tensor* out,
                                                const ragtile_gemm_options* options, void* stream);

/* out[g, :counts[g]] = a[g, :counts[g]] * b[g]^T, with a [G, capacity, K], out [G, capacity, N]. */
RAGTILE_API ragtile_status ragtile_masked_grouped_gemm(
    const ragtile_quantized* a, const ragtile_quantized* b, const ragtile_tensor* counts,
    const ragtile_tensor* out, const ragtile_gemm_options* options, void* stream);

/* One group: b is [N, K] and the bias [N]. */
RAGTILE_API ragtile_status ragtile_gemm(const ragtile_quantized* a, const ragtile_quantized* b,
                                        const ragtile_tensor* out,
                                        const ragtile_gemm_options* options, void* stream);

/* ragtile_gemm on plain rows x, [T, K], of any float type and layout, which it brings to the format
 * that the weight multiplies. The workspace is as for ragtile_moe. */
RAGTILE_API ragtile_status ragtile_linear(const ragtile_tensor* x, const ragtile_quantized* weight,
                                          const ragtile_tensor* out, void* workspace,
                                          size_t workspace_bytes,
                                          const ragtile_linear_options* options, void* stream);

RAGTILE_API ragtile_status ragtile_linear_workspace_size(const ragtile_tensor* x,
                                                         const ragtile_quantized* weight,
                                                         const ragtile_linear_options* options,
                                                         size_t* bytes);

/* Chooses each token's k best experts, best first, by the FP32 logits hidden * weight^T. Ties go to
 * the lower id, and a NaN counts as the best. hidden: [T, H] and weight: [E, H], of any float
 * types; topk_weights (FLOAT32) and topk_ids (INT32): contiguous [T, k]. The workspace is as for
 * ragtile_moe. */
RAGTILE_API ragtile_status ragtile_route(const ragtile_tensor* hidden, const ragtile_tensor* weight,
                                         const ragtile_tensor* topk_weights,
                                         const ragtile_tensor* topk_ids, void* workspace,
                                         size_t workspace_bytes,
                                         const ragtile_route_options* options, void* stream);

RAGTILE_API ragtile_status ragtile_route_workspace_size(const ragtile_tensor* hidden,
                                                        const ragtile_tensor* weight,
                                                        const ragtile_route_options* options,
                                                        size_t* bytes);

/* Reads `x` once and quantizes both it and its transpose to block FP8. Either result may be NULL,
 * and the rows of their data must be contiguous and 16-byte aligned.
 * With `offs` NULL, x is [R, C] or [G, R, C], and `transposed` is [C, R] or [G, C, R].
 * With `offs`, x is [M, C], `out` is FP8_1X128, and `transposed` has data [C, M + 32 G] and
 * M / 128 + G + 1 columns of scales, because its blocks restart at each group. */
RAGTILE_API ragtile_status ragtile_quantize_both_ways(
    const ragtile_tensor* x, const ragtile_tensor* offs, const ragtile_quantized* out,
    const ragtile_quantized* transposed, const ragtile_quantize_options* options, void* stream);

/* Transposes weights of any quantized format into FP8_128X128, for the gradient of their input. It
 * quantizes the values that they have in BFLOAT16. The rows of its data are as for the call above.
 */
RAGTILE_API ragtile_status ragtile_requantize_transposed(const ragtile_quantized* weights,
                                                         const ragtile_quantized* transposed,
                                                         void* stream);

/* out[g] = dy[offs[g-1]:offs[g]]^T * x[offs[g-1]:offs[g]], with out contiguous [G, N, K].
 * `dy` (FP8_1X128) and `x` (FP8_128X128) are the `transposed` results of
 * ragtile_quantize_both_ways for these `offs`. */
RAGTILE_API ragtile_status ragtile_weight_gradient(
    const ragtile_quantized* dy, const ragtile_quantized* x, const ragtile_tensor* offs,
    const ragtile_tensor* out, const ragtile_weight_gradient_options* options, void* stream);

/* out[g] is the sum of the rows dy[offs[g-1]:offs[g]]. dy: [M, N]; out: FLOAT32 [G, N]. */
RAGTILE_API ragtile_status ragtile_bias_gradient(const ragtile_tensor* dy,
                                                 const ragtile_tensor* offs,
                                                 const ragtile_tensor* out, void* stream);

/* A whole expert layer. hidden and out: [T, H]; gate_up: [E, 2 I, H]; down: [E, H, I];
 * the weights are in any format, with contiguous, 16-byte aligned rows.
 * topk_ids: INT32 or INT64 [T, k]; topk_weights: [T, k]. An id outside [0, E) adds nothing.
 * `workspace` is on the tensors' device, starts on a multiple of 16 bytes, overlaps none of them
 * and needs no clearing. `out` may be `hidden`. */
RAGTILE_API ragtile_status ragtile_moe(
    const ragtile_tensor* hidden, const ragtile_quantized* gate_up, const ragtile_quantized* down,
    const ragtile_tensor* topk_ids, const ragtile_tensor* topk_weights, const ragtile_tensor* out,
    void* workspace, size_t workspace_bytes, const ragtile_moe_options* options, void* stream);

/* The bytes that ragtile_moe needs for these arguments, which also serve for fewer tokens.
 * They depend on the shapes, the formats, and whether FP8_1X128 scales have a stride of 0. */
RAGTILE_API ragtile_status ragtile_moe_workspace_size(
    const ragtile_tensor* hidden, const ragtile_quantized* gate_up, const ragtile_quantized* down,
    const ragtile_tensor* topk_ids, const ragtile_moe_options* options, size_t* bytes);

/* The backward pass of ragtile_moe, in block FP8, with that call's options. dy: [T, H].
 * The weights are transposed, in FP8_128X128: [E, H, 2 I] and [E, I, H].
 * Only the gradient of gate_up needs `hidden`, only that of hidden needs `gate_up_transposed`, and
 * those of down and down_bias do not need `down_transposed`. What is not needed may be NULL.
 * The workspace is as for ragtile_moe. */
RAGTILE_API ragtile_status ragtile_moe_backward(
    const ragtile_tensor* dy, const ragtile_tensor* hidden,
    const ragtile_quantized* gate_up_transposed, const ragtile_quantized* down_transposed,
    const ragtile_tensor* topk_weights, const ragtile_moe_gradients* gradients, void* workspace,
    size_t workspace_bytes, const ragtile_moe_options* options, void* stream);

RAGTILE_API ragtile_status ragtile_moe_backward_workspace_size(
    const ragtile_tensor* dy, const ragtile_tensor* hidden,
    const ragtile_quantized* gate_up_transposed, const ragtile_quantized* down_transposed,
    const ragtile_tensor* topk_weights, const ragtile_moe_gradients* gradients,
    const ragtile_moe_options* options, size_t* bytes);

/* out[e, :counts[e]] is expert e's result for hidden[e, :counts[e]]. counts: INT32 [E]; hidden and
 * the contiguous out: [E, capacity, H]. All rows of `hidden` must be evenly spaced, and so must
 * those of its scales. The rest is as for ragtile_moe. */
RAGTILE_API ragtile_status ragtile_masked_moe(
    const ragtile_tensor* hidden, const ragtile_quantized* gate_up, const ragtile_quantized* down,
    const ragtile_tensor* counts, const ragtile_tensor* out, void* workspace,
    size_t workspace_bytes, const ragtile_moe_options* options, void* stream);

RAGTILE_API ragtile_status ragtile_masked_moe_workspace_size(const ragtile_tensor* hidden,
                                                             const ragtile_quantized* gate_up,
                                                             const ragtile_quantized* down,
                                                             const ragtile_moe_options* options,
                                                             size_t* bytes);

/* Whether this build can multiply rows in format `a` by weights in format `b` on `device`. If it
 * cannot, ragtile_last_error gives the reason. */
RAGTILE_API bool ragtile_supports(ragtile_device device, ragtile_format a, ragtile_format b);

/* Why the calling thread's latest failed call failed. Valid until its next failure. */
RAGTILE_API const char* ragtile_last_error(void);

RAGTILE_API const char* ragtile_version(void);

/* The instruction set that the CPU backend uses here: "avx512", "avx2" or "baseline". */
RAGTILE_API const char* ragtile_cpu_instruction_set(void);

/* The GPU architectures that the library was built for, as "80 90"; "" without CUDA. */
RAGTILE_API const char* ragtile_cuda_architectures(void);

#ifdef __cplusplus
}
#endif

#endif
