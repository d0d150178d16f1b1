#pragma once

#include "ops/gemm.hpp"
#include "ops/moe/expert_ids.hpp"
#include "ops/moe/gating.hpp"
#include "ops/moe/interleaving.hpp"

namespace ragtile {

// A product with so few rows for each weight matrix that its time is that of reading the weights.
// It needs no sort and no copy of its rows, and gives the bits of MGroupedGemm.
struct StreamingGemm {
  static constexpr bool kGpuOnly = true;
  // Each thread block keeps a table of the routing in shared memory.
  static constexpr int kMostExperts = 1024;
  static constexpr int kMostSlots = 1024;

  ragtile_format a_format;
  View a;  // in that format, unless this is part of a QuantizingGemm
  View a_scales;
  QuantizedView weights;
  View bias;
  View out;  // a row for each slot

  // Slot s multiplies row s / slots_per_row of `a` by its expert's matrix. Without ids, each row of
  // `a` is a slot of matrix 0.
  ExpertIds ids;
  const int32_t* matrices = nullptr;  // as in Groups
  int32_t slots_per_row = 1;
  int32_t* slot_rows = nullptr;  // if given, gets each slot's row of `out`, or kNoExpert

  // If gated, the weights have gate and up rows, and `out` gets their gated values in BF16.
  bool is_gated = false;
  Interleaving interleaving;
  Gating gating;

  // Of this one's inputs, the previous kernel writes only `a` and its scales, and it lets this one
  // start only after its own wait. So this one may read all else while that one still runs.
  bool only_a_is_pending = false;
  int32_t max_sms;

  // `gemm` must have a single group of all its rows.
  static StreamingGemm dense(const MGroupedGemm& gemm) {
    return {.a_format = gemm.a_format,
            .a = gemm.a,
            .a_scales = gemm.a_scales,
            .weights = gemm.weights,
            .bias = gemm.bias,
            .out = gemm.out,
            .max_sms = gemm.max_sms};
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE bool is_dense() const { return !ids.view.present(); }
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t matrix_of(int32_t expert) const {
    return matrices == nullptr ? expert : load<true>(matrices + expert);
  }
  [[nodiscard]] FormatPair formats() const { return {a_format, weights.format}; }
};

}  // namespace ragtile
