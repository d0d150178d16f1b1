// Threads and vectors. Kernels are plain loops, compiled once for each instruction set.
#pragma once

#include <omp.h>

#include <cfenv>

#include "cpu/backend.hpp"

namespace ragtile::cpu {

// `flatten` inlines the whole task, which is what compiles it for the wrapper's target.
template <class Task>
[[gnu::flatten]] void run_baseline(const Task& task, int64_t index) {
  task(index);
}

#ifdef __x86_64__
template <class Task>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(const Task& task, int64_t index) {
  task(index);
}

template <class Task>
[[gnu::flatten, gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]] void run_avx512(
    const Task& task, int64_t index) {
  task(index);
}
#endif

// The formats keep subnormals and round to nearest, whatever mode the caller's threads are in.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t saved_{};
};

inline int thread_count() { return omp_get_max_threads(); }
inline int index_in_team() { return omp_get_thread_num(); }

// Otherwise the caller's thread runs the tasks, since even a team of one costs a microsecond.
inline bool needs_team(int64_t count, int grain) { return count > grain && thread_count() > 1; }

// Calls `task(index)` for each index below `count`, `grain` at a time. Tasks must not throw.
template <class Task>
void parallel_for([[maybe_unused]] InstructionSet set, int64_t count, int grain, const Task& task) {
  auto* run = run_baseline<Task>;
#ifdef __x86_64__
  if (set == InstructionSet::kAvx2) run = run_avx2<Task>;
  if (set >= InstructionSet::kAvx512) run = run_avx512<Task>;
#endif
  if (!needs_team(count, grain)) {
    const DefaultFloatMode mode;
    for (int64_t index = 0; index < count; ++index) run(task, index);
    return;
  }
#pragma omp parallel
  {
    const DefaultFloatMode mode;
#pragma omp for schedule(dynamic, grain)
    for (int64_t index = 0; index < count; ++index) run(task, index);
  }
}

}  // namespace ragtile::cpu
