// What every call of the C interface does: pick a backend, and turn exceptions into statuses.
#pragma once

#include <ragtile/ragtile.h>

#include <string>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "plan/error.hpp"

namespace ragtile::api {

inline thread_local std::string last_error;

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

inline bool is_cpu(ragtile_device device) { return device.type == RAGTILE_DEVICE_CPU; }

template <class Problem>
void run_on(ragtile_device device, void* stream, const Problem& problem) {
  if constexpr (requires { problem.has_work(); }) {
    if (!problem.has_work()) return;
  }
  // What the CPU lacks is never planned for it.
  if constexpr (requires { cpu::run(problem); }) {
    if (is_cpu(device)) return cpu::run(problem);
  }
  gpu::run(problem, {device.index, stream});
}

}  // namespace ragtile::api
