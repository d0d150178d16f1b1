// Decisions that the host takes without seeing the group sizes.
#pragma once

#include "plan/problems.hpp"
#include "plan/schedule.hpp"

namespace ragtile::plan {

struct KernelChoice {
  int blocks;  // in one worker
  int workers;
};

inline KernelChoice choose_kernel(const GemmProblem& problem, int device_sms) {
  const int sms = problem.max_sms > 0 ? lesser(problem.max_sms, device_sms) : device_sms;
  // Pairs load less and read memory in a better order, but are slower to start and coarser to deal.
  const int64_t tiles = most_tiles(problem.groups, problem.out.columns);
  const int blocks = tiles > sms && sms >= 2 && problem.out.columns > kTileColumns ? 2 : 1;
  return {blocks, sms / blocks};
}

// The copy engine writes whole multiples of 16 bytes, at addresses that are such multiples.
inline bool can_store_by_pool(const View& out) {
  return out.has_aligned_rows() && int64_t{out.columns} * size_of(out.dtype) % kAlignment == 0;
}

}  // namespace ragtile::plan
