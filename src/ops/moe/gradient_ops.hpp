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

// The gradient of each slot's routing weight: its dot products, and its token's with the bias.
struct RouterGradient {
  View dot_products;
  View dy;    // [1, T, H]
  View bias;  // [1, E, H], or absent
  Groups groups;
  Routing routing;
  View out;  // [1, T, k]

  [[nodiscard]] int32_t items() const { return out.rows * out.columns; }

  template <class Team>
  RAGTILE_HOST_DEVICE void compute(int32_t slot, Team team) const {
    const int32_t token = slot / routing.top_k;
    const int32_t row = routing.rows[slot];
    float sum = 0;
    if (row != kNoExpert) {
      for (int32_t column = team.member; column < dot_products.columns; column += Team::kSize)
        sum += *dot_products.at<float>(0, row, column);
      if (bias.present()) sum += bias_term(token, groups.group_of(row), team);
    }
    sum = team.sum(sum);
    if (team.member != 0) return;
    visit_float(out.dtype, [&]<class Number>(Number) {
      *out.at<Number>(0, token, slot % routing.top_k) = Number::from(sum);
    });
  }

 private:
  template <class Team, class Vectors = typename Team::Vectors>
  [[nodiscard]] RAGTILE_HOST_DEVICE float bias_term(int32_t token, int32_t expert,
                                                    Team team) const {
    float sum = 0;
    for (int32_t column = team.member * Vectors::kLength; column < dy.columns;
         column += Team::kSize * Vectors::kLength) {
      float first[Vectors::kLength];
      float second[Vectors::kLength];
      Vectors::load(dy, token, column, first);
      Vectors::load(bias, expert, column, second);
      for (int i = 0; i < Vectors::kLength; ++i) sum = fmaf(first[i], second[i], sum);
    }
    return sum;
  }
};

}  // namespace ragtile
