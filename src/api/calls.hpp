// What every call of the C interface does: pick a backend, and turn exceptions into statuses.
#pragma once

#include <ragtile/ragtile.h>

#include <string>

#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace ragtile::api {

inline thread_local std::string last_error;

template <class Call>
ragtile_status guarded(Call call) noexcept {
  try {
    call();
    return RAGTILE_OK;
  } catch (const Failure& failure) {
    last_error = failure.what();
    return failure.status;
  } catch (const std::exception& exception) {
    last_error = exception.what();
    return RAGTILE_RUNTIME_ERROR;
  }
}

template <class Value>
const Value& required(const Value* pointer, const char* name) {
  if (pointer == nullptr) fail(RAGTILE_INVALID_VALUE, name, " is null");
  return *pointer;
}

template <class Options>
Options or_defaults(const Options* options) {
  return options != nullptr ? *options : Options{};
}

inline bool is_cpu(ragtile_device device) { return device.type == RAGTILE_DEVICE_CPU; }

// Calls `call(queue)`. Give it an `auto` parameter, so that a build without CUDA never instantiates
// it.
template <class Call>
void on_gpu(ragtile_device device, [[maybe_unused]] void* stream, [[maybe_unused]] Call call) {
  require(device.type == RAGTILE_DEVICE_CUDA, "the device has type ", static_cast<int>(device.type),
          "; it must be a RAGTILE_DEVICE value");
#ifdef RAGTILE_HAS_CUDA
  call(gpu::Queue{device.index, stream});
#else
  fail(RAGTILE_UNSUPPORTED, "the tensors are on cuda:", device.index,
       ", but this ragtile was built without CUDA; build it again with nvcc on the PATH");
#endif
}

// Both backends must take a problem, unless it says that it is planned for only one.
template <class Problem>
void run_on(ragtile_device device, void* stream, const Problem& problem) {
  if constexpr (requires { problem.has_work(); }) {
    if (!problem.has_work()) return;
  }
  if constexpr (!requires { Problem::kGpuOnly; }) {
    if (is_cpu(device)) return cpu::run(problem);
  }
  if constexpr (!requires { Problem::kCpuOnly; })
    on_gpu(device, stream, [&](auto queue) { gpu::run(problem, queue); });
}

// `ops` holds variants.
void run_each(ragtile_device device, void* stream, const auto& ops) {
  for (const auto& op : ops)
    std::visit([&](const auto& next) { run_on(device, stream, next); }, op);
}

}  // namespace ragtile::api
