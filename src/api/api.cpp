// The quantizers and products of the C interface.
#include <array>

#include "api/calls.hpp"

namespace ragtile::api {
namespace {

using Kind = Groups::Kind;

template <class Problem>
void run_on_groups(ragtile_device device, void* stream, const Problem& problem,
                   const Groups& groups, bool validate = false) {
  if (is_cpu(device)) {
    check_groups(groups);
  } else if (validate) {
    on_gpu(device, stream, [&](auto queue) { gpu::check_groups(groups, queue); });
  }
  run_on(device, stream, problem);
}

void multiply(const ragtile_quantized* a, const ragtile_quantized* b, Kind kind,
              const ragtile_tensor& numbers, const ragtile_tensor* out,
              const ragtile_gemm_options& options, void* stream) {
  required(a, "a");
  const auto problem =
      check_gemm(*a, required(b, "b"), kind, numbers, required(out, "out"), options);
  run_on_groups(out->device, stream, problem, problem.groups, options.validate);
}

}  // namespace
}  // namespace ragtile::api

using namespace ragtile;
using namespace ragtile::api;

ragtile_status ragtile_quantize(const ragtile_tensor* x, const ragtile_quantized* out,
                                const ragtile_quantize_options* options, void* stream) {
  return guarded([&] {
    required(x, "x");
    if (is_per_token(required(out, "out")))
      return run_on(x->device, stream, check_quantize_per_token(*x, *out, or_defaults(options)));
    const auto problem = check_quantize(*x, *out, or_defaults(options));
    if (is_cpu(x->device)) check_importance_values(problem.importance);
    run_on(x->device, stream, problem);
  });
}

ragtile_status ragtile_dequantize(const ragtile_quantized* q, const ragtile_tensor* out,
                                  void* stream) {
  return guarded([&] {
    const auto problem = check_dequantize(required(q, "q"), required(out, "out"));
    run_on(out->device, stream, problem);
  });
}

ragtile_status ragtile_grouped_gemm(const ragtile_quantized* a, const ragtile_quantized* b,
                                    const ragtile_tensor* offs, const ragtile_tensor* out,
                                    const ragtile_gemm_options* options, void* stream) {
  return guarded([&] {
    multiply(a, b, Kind::kEnds, required(offs, "offs"), out, or_defaults(options), stream);
  });
}

ragtile_status ragtile_masked_grouped_gemm(const ragtile_quantized* a, const ragtile_quantized* b,
                                           const ragtile_tensor* counts, const ragtile_tensor* out,
                                           const ragtile_gemm_options* options, void* stream) {
  return guarded([&] {
    multiply(a, b, Kind::kCounts, required(counts, "counts"), out, or_defaults(options), stream);
  });
}

ragtile_status ragtile_gemm(const ragtile_quantized* a, const ragtile_quantized* b,
                            const ragtile_tensor* out, const ragtile_gemm_options* options,
                            void* stream) {
  return guarded([&] { multiply(a, b, Kind::kWhole, {}, out, or_defaults(options), stream); });
}

ragtile_status ragtile_quantize_both_ways(const ragtile_tensor* x, const ragtile_tensor* offs,
                                          const ragtile_quantized* out,
                                          const ragtile_quantized* transposed,
                                          const ragtile_quantize_options* options, void* stream) {
  return guarded([&] {
    const auto problem =
        check_both_ways(required(x, "x"), or_defaults(offs), out, transposed, or_defaults(options));
    run_on_groups(x->device, stream, problem, problem.patches.groups);
  });
}

ragtile_status ragtile_requantize_transposed(const ragtile_quantized* weights,
                                             const ragtile_quantized* transposed, void* stream) {
  return guarded([&] {
    const auto problem =
        check_requantize(required(weights, "weights"), required(transposed, "transposed"));
    run_on(weights->data.device, stream, problem);
  });
}

ragtile_status ragtile_weight_gradient(const ragtile_quantized* dy, const ragtile_quantized* x,
                                       const ragtile_tensor* offs, const ragtile_tensor* out,
                                       const ragtile_weight_gradient_options* options,
                                       void* stream) {
  return guarded([&] {
    const auto problem =
        check_weight_gradient(required(dy, "dy"), required(x, "x"), required(offs, "offs"),
                              required(out, "out"), or_defaults(options));
    run_on_groups(out->device, stream, problem, problem.groups, or_defaults(options).validate);
  });
}

ragtile_status ragtile_bias_gradient(const ragtile_tensor* dy, const ragtile_tensor* offs,
                                     const ragtile_tensor* out, void* stream) {
  return guarded([&] {
    const auto problem =
        check_bias_gradient(required(dy, "dy"), required(offs, "offs"), required(out, "out"));
    run_on_groups(out->device, stream, problem, problem.groups);
  });
}

bool ragtile_supports(ragtile_device device, ragtile_format a, ragtile_format b) {
  const auto check = [&] {
    require_gemm_pair({a, b}, RAGTILE_UNSUPPORTED);
    if (is_cpu(device)) return;
    on_gpu(device, nullptr, [](auto queue) { gpu::gemm_kernels(queue.device); });
  };
  return guarded(check) == RAGTILE_OK;
}

const char* ragtile_last_error() { return last_error.c_str(); }

const char* ragtile_version() { return RAGTILE_VERSION; }

const char* ragtile_cpu_instruction_set() {
  constexpr std::array kNames = {"baseline", "avx2", "avx512", "avx512"};
  return kNames[static_cast<size_t>(cpu::best_instruction_set())];
}

const char* ragtile_cuda_architectures() { return RAGTILE_CUDA_ARCHITECTURES; }
