#include <array>

#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"
#include "plan/dispatch.hpp"

namespace ragtile::cpu {

void run(const plan::BiasGradientProblem& problem, InstructionSet set) {
  const Chunks chunks{1, problem.out.rows, ceil_div(problem.out.columns, kChunkColumns)};
  plan::visit_float(problem.dy.dtype, [&]<class Input>(Input) {
    parallel_for(set, chunks.count(), 1, [&](auto, int64_t index) {
      const Place start = chunks[index];
      std::array<float, kChunkColumns> sums{};
      const plan::RowRange rows = problem.groups.rows(start.row);
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        visit_row<Input>(problem.dy, {0, row, start.column}, kChunkColumns,
                         [&](int i, const Input& number) { sums[i] += number.value(); });
      }
      write_floats<formats::Float32>(problem.out, start, kChunkColumns, sums.data());
    });
  });
}

}  // namespace ragtile::cpu
