#pragma once

#include <cuda.h>

#include "plan/products.hpp"

namespace ragtile::gpu {

struct GemmParameters {
  CUtensorMap row_pool[plan::LoadPool::kSize];
  CUtensorMap weights;
  CUtensorMap store_pool[plan::StorePool::kSize];
  CUtensorMap previous_sums;
  plan::GemmProblem problem;
  uint32_t* ticket_counter;
  bool has_store_pool;
  bool loads_previous_sums;
};

struct GatedParameters : GemmParameters {
  plan::GatedOutput output;
};

struct DecodingParameters : GemmParameters {
  plan::QuantizedView quantized;
};

class DeviceScope;

// Describes the operands to the copy engine.
GemmParameters describe_loads(const DeviceScope& scope, const plan::GemmProblem& problem,
                              int panel_columns, int weight_row_bytes);

// For block FP8 operands; describes the output too.
GemmParameters make_parameters(const DeviceScope& scope, const plan::GemmProblem& problem,
                               int panel_columns);

template <class Tiling, class Product>
void launch_gemm(const DeviceScope& scope, const plan::GemmProblem& problem, int sms);

template <class Tiling>
void launch_gated_gemm(const DeviceScope& scope, const plan::GatedGemmProblem& problem, int sms);

template <class Format>
void launch_decoding_gemm(const DeviceScope& scope, const plan::DecodingGemmProblem& problem,
                          int sms);

}  // namespace ragtile::gpu
