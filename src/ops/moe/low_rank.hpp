// Low-rank adapters, which add b a to each expert's matrix. They are multiplied in BF16, beside the
// quantized products. A "thin" matrix has a column for each of an adapter's ranks.
#pragma once

#include "core/groups.hpp"
#include "ops/arguments.hpp"

namespace ragtile {

struct Adapter {
  View a;  // [E, r, K]
  View b;  // [E, N, r]

  [[nodiscard]] bool present() const { return a.present() || b.present(); }
};

// `shape` is [E, N, K]. The adapter may be absent.
Adapter check_adapter(const ragtile_adapter& adapter, std::string_view name,
                      const Argument& neighbour, const Shape& shape);

// A packed factor has zeros up to multiples of these, so that no kernel tests its edges.
constexpr int kRankStep = 16;
constexpr int kLengthStep = 128;

// BF16 rows for each group's rows, which may be the tokens that those stand for.
struct SourceRows {
  View matrix;
  const int32_t* tokens = nullptr;

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t source(int32_t row) const {
    return tokens == nullptr ? row : tokens[row];
  }
};

// Copies a stack of any type and strides to a contiguous one in BF16, which may be larger.
struct PackFactor {
  View factor;
  View out;

  [[nodiscard]] View extent() const {
    return {.rows = out.matrices * out.rows, .columns = out.columns};
  }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t index, int32_t column) const {
    const int32_t matrix = index / out.rows;
    const int32_t row = index % out.rows;
    float values[Vectors::kLength];
    Vectors::load(factor.window(matrix, 0, 0, factor.rows, factor.columns), row, column, values);
    Vectors::store(out.window(matrix, 0, 0, out.rows, out.columns), row, column, values);
  }
};

// out = factor * out + other
struct AddRows {
  View out;
  View other;
  float factor;

  [[nodiscard]] const View& extent() const { return out; }

  template <class Vectors>
  RAGTILE_HOST_DEVICE void compute(int32_t row, int32_t column) const {
    float values[2][Vectors::kLength];
    Vectors::load(out, row, column, values[0]);
    Vectors::load(other, row, column, values[1]);
    for (int i = 0; i < Vectors::kLength; ++i) values[0][i] = factor * values[0][i] + values[1][i];
    Vectors::store(out, row, column, values[0]);
  }
};

// thin = rows factor^T, for each group.
struct Shrink {
  SourceRows rows;
  View factor;  // packed [E, r, L]
  View thin;
  Groups groups;

  [[nodiscard]] bool has_work() const { return !thin.empty(); }
};

// out += thin factor^T, for each group.
struct Expand {
  View thin;
  View factor;  // packed [E, L, r]: contiguous along r for a GPU, and along L for a CPU
  View out;     // of any float type
  Groups groups;

  [[nodiscard]] bool has_work() const { return !out.empty(); }
};

// out = thin^T rows, for each group. Each thin row is first multiplied by its weight, if it has
// one, and rounded to BF16.
struct FactorGradient {
  View thin;
  const float* row_weights;
  SourceRows rows;
  View out;  // [E, r, L], of any float type and strides
  Groups groups;
};

}  // namespace ragtile
