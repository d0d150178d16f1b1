#include <memory>
#include <utility>
#include <vector>

#include "cpu/gemm_block.hpp"
#include "cpu/parallel.hpp"
#include "plan/products.hpp"

namespace ragtile::cpu {
namespace {

// Even parts, since each part decodes the weights again however few rows it has.
template <class RowGroups>
std::vector<Block> split_rows(const RowGroups& groups) {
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

// One group of a weight gradient is a GEMM on windows of the operands.
plan::GemmProblem one_group(const plan::GemmProblem& problem, Block& block) {
  const int32_t group = std::exchange(block.group, 0);
  const plan::Depth depth = plan::RaggedDepth(problem).depth(group);
  const auto columns = [](const plan::View& view, int32_t first, int32_t count) {
    return view.window(0, 0, first, view.rows, count);
  };
  return {.a = columns(problem.a, depth.first_column, depth.columns),
          .a_scales = columns(problem.a_scales, depth.first_slice, depth.slices),
          .b = columns(problem.b, depth.first_column, depth.columns),
          .b_scales = columns(problem.b_scales, depth.first_slice, depth.slices),
          .out = problem.out.window(group, 0, 0, problem.out.rows, problem.out.columns),
          .accumulate = problem.accumulate};
}

// The problem that one block belongs to, given the whole.
using Part = plan::GemmProblem (*)(const plan::GemmProblem&, Block&);

plan::GemmProblem whole(const plan::GemmProblem& problem, Block&) { return problem; }

void multiply(const plan::GemmProblem& problem, const plan::QuantizedView* microscaled,
              const std::vector<Block>& row_blocks, Part part_of, InstructionSet set) {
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
    const plan::GemmProblem part = part_of(problem, block);
    BlockMultiplier<Simd>(part, microscaled, block, scratch[thread_index()]).run();
  });
  if (problem.zero_tail) zero_spare_rows(problem);
}

}  // namespace

void run(const plan::GemmProblem& problem, InstructionSet set) {
  multiply(problem, nullptr, split_rows(problem.groups), whole, set);
}

void run(const plan::DecodingGemmProblem& problem, InstructionSet set) {
  multiply(problem, &problem.quantized, split_rows(problem.groups), whole, set);
}

void run(const plan::WeightGradientProblem& problem, InstructionSet set) {
  multiply(problem, nullptr, split_rows(plan::RaggedDepth::output_rows(problem)), one_group, set);
}

}  // namespace ragtile::cpu
