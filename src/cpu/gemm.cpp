#include <memory>
#include <vector>

#include "cpu/gemm_block.hpp"
#include "cpu/parallel.hpp"

namespace ragtile::cpu {
namespace {

// Even parts, since each part decodes the weights again however few rows it has.
std::vector<Block> split_rows(const plan::Groups& groups) {
  std::vector<Block> blocks;
  for (int32_t group = 0; group < groups.count; ++group) {
    auto [row, end] = groups.rows(group);
    for (int32_t parts = ceil_div(end - row, kBlockRows); parts > 0; --parts) {
      blocks.push_back({group, row, ceil_div(end - row, parts)});
      row += blocks.back().rows;
    }
  }
  return blocks;
}

void zero_spare_rows(const plan::GemmProblem& problem) {
  const plan::View& out = problem.out;
  const int64_t row_bytes = int64_t{out.columns} * plan::size_of(out.dtype);
  for (int32_t row = problem.groups.first_spare_candidate(); row < out.rows; ++row) {
    if (problem.groups.is_spare(row)) {
      std::memset(static_cast<char*>(out.data) + row * row_bytes, 0, row_bytes);
    }
  }
}

}  // namespace

void run(const plan::GemmProblem& problem, InstructionSet set) {
  const std::vector<Block> row_blocks = split_rows(problem.groups);
  const auto down = static_cast<int64_t>(row_blocks.size());
  const int32_t columns = problem.out.columns;
  // Narrower blocks decode the rows more often, so they are only for keeping all threads busy.
  int width = kBlockColumns;
  while (width > kMostStripColumns && down * ceil_div(columns, width) < 2L * thread_count()) {
    width /= 2;
  }
  const int32_t across = ceil_div(columns, width);

  const auto scratch = std::make_unique_for_overwrite<Scratch[]>(thread_count());
  parallel_for(set, down * across, 1, [&]<class Simd>(Simd, int64_t index) {
    Block block = row_blocks[index / across];
    block.column = static_cast<int32_t>(index % across) * width;
    block.columns = std::min(columns - block.column, width);
    BlockMultiplier<Simd>(problem, block, scratch[thread_index()]).run();
  });
  if (problem.zero_tail) zero_spare_rows(problem);
}

}  // namespace ragtile::cpu
