// The C interface: check the arguments, pick a backend, and turn exceptions into statuses.
#include <ragtile/ragtile.h>

#include <array>
#include <string>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "plan/error.hpp"

namespace ragtile {
namespace {

using Kind = plan::Groups::Kind;

thread_local std::string last_error;

template <class Call>
ragtile_status guarded(Call call) noexcept {
  try {
    call();
    return RAGTILE_OK;
  } catch (const plan::Failure& failure) {
    last_error = failure.what();
    return failure.status;
  } catch (const std::exception& exception) {
    last_error = exception.what();
    return RAGTILE_RUNTIME_ERROR;
  }
}

template <class Value>
const Value& required(const Value* pointer, const char* name) {
  if (pointer == nullptr) plan::fail(RAGTILE_INVALID_VALUE, name, " is null");
  return *pointer;
}

template <class Options>
Options or_defaults(const Options* options) {
  return options != nullptr ? *options : Options{};
}

template <class Problem>
void run_on(ragtile_device device, void* stream, const Problem& problem) {
  if (device.type == RAGTILE_DEVICE_CPU) {
    cpu::run(problem);
  } else {
    gpu::run(problem, {device.index, stream});
  }
}

template <class Problem>
void run_on_groups(ragtile_device device, void* stream, const Problem& problem,
                   bool validate = false) {
  if (device.type == RAGTILE_DEVICE_CPU) {
    plan::check_groups(problem.groups);
  } else if (validate) {
    gpu::check_groups(problem.groups, {device.index, stream});
  }
  if (problem.has_work()) run_on(device, stream, problem);
}

void multiply(const ragtile_quantized* a, const ragtile_quantized* b, Kind kind,
              const ragtile_tensor& numbers, const ragtile_tensor* out,
              const ragtile_gemm_options& options, void* stream) {
  const plan::GemmProblem problem = plan::check_gemm(required(a, "a"), required(b, "b"), kind,
                                                     numbers, required(out, "out"), options);
  run_on_groups(out->device, stream, problem, options.validate);
}

}  // namespace
}  // namespace ragtile

using namespace ragtile;

ragtile_status ragtile_quantize(const ragtile_tensor* x, const ragtile_quantized* out,
                                const ragtile_quantize_options* options, void* stream) {
  return guarded([&] {
    const auto problem =
        plan::check_quantize(required(x, "x"), required(out, "out"), or_defaults(options));
    run_on(x->device, stream, problem);
  });
}

ragtile_status ragtile_dequantize(const ragtile_quantized* q, const ragtile_tensor* out,
                                  void* stream) {
  return guarded([&] {
    const auto problem = plan::check_dequantize(required(q, "q"), required(out, "out"));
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
    const auto problem = plan::check_both_ways(required(x, "x"), or_defaults(offs), out, transposed,
                                               or_defaults(options));
    run_on_groups(x->device, stream, problem);
  });
}

ragtile_status ragtile_weight_gradient(const ragtile_quantized* dy, const ragtile_quantized* x,
                                       const ragtile_tensor* offs, const ragtile_tensor* out,
                                       const ragtile_weight_gradient_options* options,
                                       void* stream) {
  return guarded([&] {
    const auto problem =
        plan::check_weight_gradient(required(dy, "dy"), required(x, "x"), required(offs, "offs"),
                                    required(out, "out"), or_defaults(options));
    run_on_groups(out->device, stream, problem, or_defaults(options).validate);
  });
}

ragtile_status ragtile_bias_gradient(const ragtile_tensor* dy, const ragtile_tensor* offs,
                                     const ragtile_tensor* out, void* stream) {
  return guarded([&] {
    const auto problem =
        plan::check_bias_gradient(required(dy, "dy"), required(offs, "offs"), required(out, "out"));
    run_on_groups(out->device, stream, problem);
  });
}

const char* ragtile_last_error() { return last_error.c_str(); }

const char* ragtile_version() { return RAGTILE_VERSION; }

const char* ragtile_cpu_instruction_set() {
  constexpr std::array kNames = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<size_t>(cpu::best_instruction_set())];
}

const char* ragtile_cuda_architectures() { return RAGTILE_CUDA_ARCHITECTURES; }
