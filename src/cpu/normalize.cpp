#include <memory>

#include "cpu/parallel.hpp"
#include "cpu/vectors.hpp"
#include "ops/dense/norm.hpp"

namespace ragtile::cpu {
namespace {

constexpr int kLength = Vectors::kLength;

void load_sum(const Normalize& op, int32_t token, int32_t column, float (&values)[kLength]) {
  Vectors::load(op.x, token, column, values);
  if (!op.norm.residual.present()) return;
  float residual[kLength];
  Vectors::load(op.norm.residual, token, column, residual);
  for (int i = 0; i < kLength; ++i) values[i] += residual[i];
  Vectors::round_to_bfloat16(values);
}

void normalize_row(const Normalize& op, const View& out, int32_t token) {
  const int32_t columns = op.x.columns;
  float values[kLength];
  float squares[kLength] = {};
  for (int32_t column = 0; column < columns; column += kLength) {
    load_sum(op, token, column, values);
    if (op.norm.sum.present()) Vectors::store(op.norm.sum, token, column, values);
    for (int i = 0; i < kLength; ++i) squares[i] = fmaf(values[i], values[i], squares[i]);
  }
  float total = 0;
  for (const float square : squares) total += square;
  const float factor = 1 / sqrtf(total / static_cast<float>(columns) + op.norm.eps);
  for (int32_t column = 0; column < columns; column += kLength) {
    float weights[kLength];
    load_sum(op, token, column, values);
    Vectors::load(op.norm.weight, 0, column, weights);
    for (int i = 0; i < kLength; ++i) values[i] = values[i] * factor * weights[i];
    Vectors::store(out, token, column, values);
  }
}

}  // namespace

void run(const Normalize& op, InstructionSet set) {
  View rows = op.x;
  std::unique_ptr<formats::BFloat16[]> room;
  if (op.norm.present()) {
    rows = op.plain;
    if (!rows.present()) {
      room = std::make_unique_for_overwrite<formats::BFloat16[]>(int64_t{op.x.rows} * op.x.columns);
      rows = {room.get(), RAGTILE_DTYPE_BFLOAT16, 1, op.x.rows, op.x.columns, 0, op.x.columns, 1};
    }
    constexpr int kRowsPerTurn = 16;
    parallel_for(set, op.x.rows, kRowsPerTurn,
                 [&](int64_t token) { normalize_row(op, rows, static_cast<int32_t>(token)); });
  }
  if (op.fp8.data.present()) run(QuantizeProblem::for_gemm(rows, op.fp8), set);
}

}  // namespace ragtile::cpu
