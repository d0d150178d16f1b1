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
  const int32_t* row_tokens;  // the row of `a` for each row of the output, or null for the same
  Interleaving interleaving;  // if the product interleaves `b`
  View channel_scales;        // if present, block FP8 takes these in place of `b_scales`
};

template <class Product>
RAGTILE_HOST_DEVICE bool gathers_a(const GemmParameters& parameters) {
  return Product::kGathersA && parameters.row_tokens != nullptr;
}

template <class Product>
RAGTILE_HOST_DEVICE uint32_t stored_b_row(const GemmParameters& parameters, uint32_t row) {
  return Product::kInterleavesB ? parameters.interleaving.stored_row(row) : row;
}

struct GatedParameters : GemmParameters {
  GatedOutput output;
};

struct MixedInputParameters : GemmParameters {
  QuantizedView quantized_weights;
};

struct GatedMixedInputParameters : MixedInputParameters {
  Gating gating;
};

// Boxes are `box_rows` by `row_bytes`, which is 128 or 64. Reads past an edge give zeros, and
// writes there are dropped, which is all that partial blocks of N and K need.
CUtensorMap describe(const View& view, int box_rows, int row_bytes = kSharedRowBytes);

// The same with four axes, so that a box takes its rows in the interleaving's order.
CUtensorMap describe_interleaved(const View& view, Interleaving interleaving, int box_rows,
                                 int row_bytes = kSharedRowBytes);

// Makes the descriptors of the operands.
GemmParameters describe_loads(const DeviceScope& scope, const GemmProblem& problem,
                              int subtile_columns, int weight_row_bytes);

// The same for an expert's first GEMM.
template <class Geometry, class Product>
GemmParameters describe_loads(const DeviceScope& scope, const GatedGemm& problem) {
  GemmParameters parameters =
      describe_loads(scope, problem.gemm, Geometry::kSubtileColumns, Geometry::kWeightRowBytes);
  parameters.row_tokens = problem.row_tokens;
  parameters.channel_scales = problem.gemm.weights.channel_scales();
  if constexpr (Product::kInterleavesB) {
    parameters.interleaving = problem.interleaving;
    parameters.b = describe_interleaved(problem.gemm.b, problem.interleaving,
                                        Geometry::kSubtileColumns, Geometry::kWeightRowBytes);
  }
  return parameters;
}

// Makes those of block FP8 operands, and of the output too.
GemmParameters describe_loads_and_stores(const DeviceScope& scope, const GemmProblem& problem,
                                         int subtile_columns);

}  // namespace ragtile::gpu::sm90
