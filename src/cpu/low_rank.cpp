// The products with an adapter's factors. A product of two BF16 values is exact, and each sum has a
// fixed order, so every instruction set gives the same bits.
#include <numeric>

#include "cpu/parallel.hpp"
#include "cpu/vectors.hpp"

namespace ragtile::cpu {
namespace {

using formats::BFloat16;
constexpr int kLength = Vectors::kLength;
static_assert(kLength == kLengthStep);

// Calls `task(group, row)` for each row that a group has.
void for_each_row(const Groups& groups, InstructionSet set, const auto& task) {
  constexpr int kRowsPerTurn = 16;
  parallel_for(set, groups.first_spare_candidate(), kRowsPerTurn, [&](int64_t index) {
    const auto row = static_cast<int32_t>(index);
    task(groups.group_of(row), row);
  });
}

}  // namespace

void run(const Shrink& op, InstructionSet set) {
  constexpr int kChains = 16;
  for_each_row(op.groups, set, [&](int32_t group, int32_t row) {
    for (int32_t first = 0; first < op.thin.columns; first += kRankStep) {
      float sums[kRankStep][kChains] = {};
      for (int32_t column = 0; column < op.factor.columns; column += kLength) {
        float values[kLength];
        read_floats<BFloat16>(op.rows.matrix, {0, op.rows.source(row), column}, kLength, values);
        for (int rank = 0; rank < kRankStep; ++rank) {
          const auto* const factors = op.factor.at<BFloat16>(group, first + rank, column);
          for (int k = 0; k < kLength; k += kChains) {
#pragma omp simd
            for (int i = 0; i < kChains; ++i)
              sums[rank][i] += values[k + i] * factors[k + i].value();
          }
        }
      }
      for (int rank = 0; rank < kRankStep; ++rank) {
        *op.thin.at<BFloat16>(0, row, first + rank) =
            BFloat16::from(std::accumulate(sums[rank], sums[rank] + kChains, 0.0F));
      }
    }
  });
}

void run(const Expand& op, InstructionSet set) {
  for_each_row(op.groups, set, [&](int32_t group, int32_t row) {
    for (int32_t column = 0; column < op.out.columns; column += kLength) {
      float sums[kLength];
      Vectors::load(op.out, row, column, sums);
      for (int32_t rank = 0; rank < op.thin.columns; ++rank) {
        const float value = op.thin.at<BFloat16>(0, row, rank)->value();
        const auto* const factors = op.factor.at<BFloat16>(group, column, rank);
#pragma omp simd
        for (int i = 0; i < kLength; ++i) sums[i] += value * factors[i].value();
      }
      Vectors::store(op.out, row, column, sums);
    }
  });
}

void run(const FactorGradient& op, InstructionSet set) {
  const Chunks patches{op.out.matrices, ceil_div(op.out.rows, kRankStep),
                       ceil_div(op.out.columns, kLength), kLength};
  parallel_for(set, patches.count(), 1, [&](int64_t index) {
    const auto [group, step, column] = patches[index];
    float sums[kRankStep][kLength] = {};
    for (auto [row, end] = op.groups.rows(group); row < end; ++row) {
      float values[kLength];
      read_floats<BFloat16>(op.rows.matrix, {0, op.rows.source(row), column}, kLength, values);
      const float weight = op.row_weights == nullptr ? 1 : op.row_weights[row];
      const auto* const thin = op.thin.at<BFloat16>(0, row, step * kRankStep);
      for (int rank = 0; rank < kRankStep; ++rank) {
        const float factor = BFloat16::from(weight * thin[rank].value()).value();
#pragma omp simd
        for (int i = 0; i < kLength; ++i) sums[rank][i] += factor * values[i];
      }
    }
    const View out = op.out.window(group, 0, 0, op.out.rows, op.out.columns);
    for (int rank = 0; rank < kRankStep; ++rank)
      Vectors::store(out, step * kRankStep + rank, column, sums[rank]);
  });
}

}  // namespace ragtile::cpu
