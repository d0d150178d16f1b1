#include <array>

#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {

void run(const BiasGradientProblem& problem, InstructionSet set) {
  const Chunks chunks{1, problem.out.rows, ceil_div(problem.out.columns, kChunkColumns)};
  visit_float(problem.dy.dtype, [&]<class Input>(Input) {
    parallel_for(set, chunks.count(), 1, [&](int64_t index) {
      const Coordinate start = chunks[index];
      std::array<float, kChunkColumns> accumulators{};
      const RowRange rows = problem.groups.rows(start.row);
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        const float weight = problem.weight_of(row);
        visit_row<Input>(
            problem.dy, {0, problem.source_of(row), start.column}, kChunkColumns,
            [&](int i, const Input& number) { accumulators[i] += weight * number.value(); });
      }
      write_floats<formats::Float32>(problem.out, start, kChunkColumns, accumulators.data());
    });
  });
}

}  // namespace ragtile::cpu
