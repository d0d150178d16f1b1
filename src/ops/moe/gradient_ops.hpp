// The operations of an expert layer's backward pass that are not GEMMs.
#pragma once

#include "ops/both_ways.hpp"
#include "ops/moe/gate_ops.hpp"

namespace ragtile {

// Copies each slot's routing weight to its row.
struct WeightScatter {
  Routing routing;
  float* row_weights;

  [[nodiscard]] const View& extent() const { return routing.weights; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t token, int32_t first) const {
    for (int32_t choice = first; choice < min(first + Vectors::kLength, routing.top_k); ++choice) {
      const int32_t row = routing.row(token, choice);
      if (row != kNoExpert) row_weights[row] = routing.weight(token, choice);
    }
  }
};

// The one pass between the GEMMs of the backward pass. It computes the activations again, so they
// need not be saved. `dy` comes without the routing weights, so its dot product with a row's
// activations is that weight's gradient, and the second GEMM's result need not be saved either.
struct ActivationGradient {
  struct Terms {
    float activation;    // times the routing weight
    GateAndUp gradient;  // of the preactivations
  };

  Halves preactivations;  // BF16
  View dy;                // BF16 [1, M, I]; absent if only `activations` is wanted
  const float* row_weights;
  Gating gating;
  Patches patches;  // of the activations

  // Each result may be absent. Values are rounded to BF16 before they are quantized.
  Fp8Copies activations;
  Fp8Copies gradient;  // only if every patch holds gate columns alone or up columns alone
  Halves plain_gradient;
  View dot_products;  // FP32, with a column for each patch across

  // Adds to `dot_product`.
  template <class Math>
  static RAGTILE_HOST_DEVICE Terms terms(const Gating& known, GateAndUp input, float outer,
                                         float weight, float& dot_product) {
    const float activation = known.apply<Math>(input);
    const GateAndUp inner = known.derivatives<Math>(input);
    dot_product = fmaf(outer, activation, dot_product);
    outer *= weight;
    return {weight * activation, {outer * inner.gate, outer * inner.up}};
  }
};

// What the second bias adds to each row's dot product: its own with the row's `dy`.
struct BiasProducts {
  View dy;    // [1, T, H]
  View bias;  // [1, E, H]
  Groups groups;
  const int32_t* row_tokens;
  float* out;

  [[nodiscard]] int32_t items() const { return groups.total_rows; }

  template <class Team, class Vectors = typename Team::Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, Team team) const {
    if (row >= groups.first_spare_candidate()) return;
    const int32_t expert = groups.group_of(row);
    float sum = 0;
    for (int32_t column = team.member * Vectors::kLength; column < dy.columns;
         column += Team::kSize * Vectors::kLength) {
      float first[Vectors::kLength];
      float second[Vectors::kLength];
      Vectors::load(dy, row_tokens[row], column, first);
      Vectors::load(bias, expert, column, second);
      for (int i = 0; i < Vectors::kLength; ++i) sum = fmaf(first[i], second[i], sum);
    }
    sum = team.sum(sum);
    if (team.member == 0) out[row] = sum;
  }
};

// The gradient of each slot's routing weight is the sum of its row's dot products.
struct RouterGradient {
  View dot_products;
  Routing routing;
  View out;  // [1, T, k]

  [[nodiscard]] View extent() const { return {.rows = dot_products.rows, .columns = 1}; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t slot, int32_t) const {
    const int32_t row = routing.rows[slot];
    float sum = 0;
    for (int32_t column = 0; row != kNoExpert && column < dot_products.columns; ++column)
      sum += *dot_products.at<float>(0, row, column);
    visit_float(out.dtype, [&]<class Number>(Number) {
      *out.at<Number>(0, slot / routing.top_k, slot % routing.top_k) = Number::from(sum);
    });
  }
};

}  // namespace ragtile
