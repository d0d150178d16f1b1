#pragma once

#include <cuda.h>

#include "plan/problems.hpp"
#include "plan/tile.hpp"

namespace ragtile::gpu {

struct GemmParameters {
  CUtensorMap row_pool[plan::LoadPool::kSize];
  CUtensorMap weights;
  CUtensorMap store_pool[plan::StorePool::kSize];
  plan::GemmProblem problem;
  uint32_t* ticket_counter;
  bool has_store_pool;  // false when the output's rows are not multiples of 16 bytes apart
};

// Describes the problem's tensors to the copy engine.
GemmParameters make_parameters(const plan::GemmProblem& problem, uint32_t* ticket_counter);

class DeviceScope;

// `kBlocks` is the size of a worker; see plan/schedule.hpp.
template <int kBlocks>
void launch_gemm(const DeviceScope& scope, const GemmParameters& parameters, int workers);

}  // namespace ragtile::gpu
