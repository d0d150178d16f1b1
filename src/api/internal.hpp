// What the Python binding needs beyond the C interface. Nothing here is public or exported.
//
// The tables are formats::kFormatTable and kGemmPairs. The layout rules are
// kRowAlignment, formats::Swizzle, and kGroupAlignment with transposed_columns and
// transposed_k_blocks.
#pragma once

#include <ragtile/ragtile.hpp>

#include <string_view>

#include "ops/gemm_pairs.hpp"
#include "ops/limits.hpp"
#include "ops/transposed.hpp"

namespace ragtile::internal {

// Whether a GEMM can read the tensor where it lies.
bool has_aligned_rows(const Tensor& tensor);

// "cpu", "hopper" or "portable". It throws if the device can run none of this build's kernels.
std::string_view gemm_kernels(Device device);

// The checks of ops/limits.hpp throw a Failure, which has a status as an Error does.

// The row operations, that expert parallelism runs around its exchanges. They trust their caller
// for shapes and dense rows.

// `slot_rows` is contiguous int32 [T, k]: the row of each slot, or -1. `weights` may be absent.
struct SlotRouting {
  Tensor slot_rows;
  Tensor weights;
};

void sort(const Tensor& ids, const Tensor& ends, const Tensor& slot_rows, void* stream);

// Fills `routing` for rows that have arrived from each rank in order of expert; see MergeRuns.
void merge_runs(const Tensor& counts, const Tensor& routing, void* stream);

// With `out_scales`, `out` is block FP8.
void scatter(const Tensor& tokens, const SlotRouting& routing, const Tensor& out,
             const Tensor& out_scales, void* stream);

void combine(const Tensor& rows, const SlotRouting& routing, const Tensor& out, void* stream);

// The fields of Refresh.
struct RefreshOptions {
  ragtile_dtype rounding;
  bool reads_all;
  bool only_records;
};

// As quantize_both_ways, for the strips whose fingerprints have changed. Those are contiguous
// INT32, at least one for each strip of Refresh.
void refresh(const Tensor& weight, const Quantized& out, const Quantized* transposed,
             const Tensor& fingerprints, RefreshOptions options, void* stream);

}  // namespace ragtile::internal
