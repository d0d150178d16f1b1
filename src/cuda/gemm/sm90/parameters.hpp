// What the host hands to a kernel: the problem, and the TMA descriptors of its tensors.
#pragma once

#include <cuda.h>

#include "cuda/gemm/sm90/launch.hpp"

namespace ragtile::gpu::sm90 {

struct GemmParameters {
  CUtensorMap a_pool[LoadPool::kSize];
  CUtensorMap b;
  CUtensorMap store_pool[StorePool::kSize];
  CUtensorMap previous_output;
  GemmProblem problem;
  uint32_t* work_counter;
  bool has_tma_store;
  bool loads_previous_output;
};

struct GatedParameters : GemmParameters {
  GatedOutput output;
};

struct MixedInputParameters : GemmParameters {
  QuantizedView quantized_weights;
};

// Makes the descriptors of the operands.
GemmParameters describe_loads(const DeviceScope& scope, const GemmProblem& problem,
                              int subtile_columns, int weight_row_bytes);

// Makes those of block FP8 operands, and of the output too.
GemmParameters describe_loads_and_stores(const DeviceScope& scope, const GemmProblem& problem,
                                         int subtile_columns);

}  // namespace ragtile::gpu::sm90
