#pragma once

#include <cuda.h>

#include "plan/products.hpp"

namespace ragtile::gpu {

struct GemmParameters {
  CUtensorMap row_pool[plan::LoadPool::kSize];
  CUtensorMap weights;
  CUtensorMap store_pool[plan::StorePool::kSize];
  plan::GemmProblem problem;
  uint32_t* ticket_counter;
  bool has_store_pool;
};

struct GatedParameters : GemmParameters {
  plan::GatedOutput output;
};

class DeviceScope;

// Describes the problem's tensors to the copy engine.
GemmParameters make_parameters(const DeviceScope& scope, const plan::GemmProblem& problem,
                               int panel_columns);

template <class Tiling, class Product>
void launch_gemm(const DeviceScope& scope, const plan::GemmProblem& problem, int sms);

template <class Tiling>
void launch_gated_gemm(const DeviceScope& scope, const plan::GatedGemmProblem& problem, int sms);

}  // namespace ragtile::gpu
