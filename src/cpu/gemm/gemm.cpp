#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/gemm/block.hpp"
#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"
#include "schedule/products.hpp"

namespace ragtile::cpu {
namespace {

// The parts are even, because each one decodes the weights again however few rows it has.
template <class RowGroups>
std::vector<Block> split_rows(const RowGroups& groups) {
  std::vector<Block> blocks;
  for (int32_t group = 0; group < groups.count; ++group) {
    auto [row, end] = groups.rows(group);
    for (int32_t parts = ceil_div(end - row, kBlockRows); parts > 0; --parts) {
      blocks.push_back({groups.matrix_of(group), row, ceil_div(end - row, parts)});
      row += blocks.back().rows;
    }
  }
  return blocks;
}

void zero_spare_rows(const GemmProblem& problem) {
  const View& out = problem.out;
  const int64_t row_bytes = int64_t{out.columns} * size_of(out.dtype);
  for (int32_t row = problem.groups.first_spare_candidate(); row < out.rows; ++row) {
    if (problem.groups.is_spare(row)) {
      std::memset(static_cast<char*>(out.data) + row * row_bytes, 0, row_bytes);
    }
  }
}

// One group of a weight gradient is a dense GEMM on windows of the operands.
MGroupedGemm one_group(const GemmProblem& problem, int32_t group) {
  const KRange range = KGrouped(problem).k_range(group);
  const auto data = [&](const View& view) {
    return view.window(0, 0, range.first_column, view.rows, range.columns);
  };
  const auto scales = [&](const View& view) {
    return view.window(0, 0, range.first_k_block, view.rows, range.k_blocks);
  };
  const GemmProblem dense{
      .a = data(problem.a),
      .a_scales = scales(problem.a_scales),
      .b = data(problem.b),
      .b_scales = scales(problem.b_scales),
      .out = problem.out.window(group, 0, 0, problem.out.rows, problem.out.columns),
      .accumulate = problem.accumulate};
  return {dense,
          RAGTILE_FORMAT_FP8_1X128,
          {RAGTILE_FORMAT_FP8_128X128, range.columns, dense.b, dense.b_scales}};
}

// Narrower blocks decode the rows more often, so they are only for keeping all threads busy.
int block_width(const GemmProblem& problem, const std::vector<Block>& row_blocks) {
  constexpr int64_t kLeastProducts = 1 << 16;  // fewer take less time than waking a thread
  if (row_blocks.empty() || thread_count() == 1) return kBlockColumns;
  const int64_t wanted = ceil_div(2L * thread_count(), std::ssize(row_blocks));
  const int64_t for_each_column =
      int64_t{problem.a.columns} * problem.out.rows / std::ssize(row_blocks);
  int width = kBlockColumns;
  while (width > kMostLanes && ceil_div(problem.out.columns, width) < wanted &&
         width / 2 * for_each_column >= kLeastProducts)
    width /= 2;
  return width;
}

// One row by BF16 weights waits only for memory, which is quicker with AVX2's fewer streams.
[[maybe_unused]] bool waits_for_memory(const MGroupedGemm& problem, const Block& block) {
  constexpr int64_t kMostCachedBytes = 4 << 20;
  const View& bytes = problem.weights.data;
  return block.rows == 1 && problem.weights.format == RAGTILE_FORMAT_BFLOAT16 &&
         int64_t{bytes.matrices} * bytes.rows * bytes.columns > kMostCachedBytes;
}

void multiply_block([[maybe_unused]] InstructionSet set, const MGroupedGemm& problem,
                    const Block& block, Scratch& scratch) {
#ifdef __x86_64__
  if (waits_for_memory(problem, block)) set = std::min(set, InstructionSet::kAvx2);
  if (set == InstructionSet::kAvx512Bf16) return multiply_with_avx512_bf16(problem, block, scratch);
  if (set == InstructionSet::kAvx512) return multiply_with_avx512(problem, block, scratch);
  if (set == InstructionSet::kAvx2) return multiply_with_avx2(problem, block, scratch);
#endif
  multiply_with_baseline(problem, block, scratch);
}

void store(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
  if (problem.bias.present()) {
    float bias[kBlockColumns];
    visit_float(problem.bias.dtype, [&]<class Number>(Number) {
      read_floats<Number>(problem.bias, {0, block.group, block.column}, block.columns, bias);
    });
    for (int row = 0; row < block.rows; ++row) {
      for (int i = 0; i < block.columns; ++i) scratch.accumulator[row][i] += bias[i];
    }
  }
  if (problem.accumulate) {
    for (int row = 0; row < block.rows; ++row) {
      visit_row<float>(
          problem.out, {0, block.row + row, block.column}, block.columns,
          [accumulator = scratch.accumulator[row]](int i, float old) { accumulator[i] += old; });
    }
  }
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    for (int row = 0; row < block.rows; ++row) {
      // Which NaN a sum keeps depends on the instructions.
      visit_row<Out>(problem.out, {0, block.row + row, block.column}, block.columns,
                     [sums = scratch.accumulator[row]](int i, Out& number) {
                       number = Out::from(is_nan(sums[i]) ? float_of(kFloatNan) : sums[i]);
                     });
    }
  });
}

// Gives the problem that a block belongs to, and makes the block's group relative to it.
using ProblemOf = std::function<MGroupedGemm(Block&)>;

void multiply(const GemmProblem& problem, const std::vector<Block>& row_blocks,
              const ProblemOf& problem_of, InstructionSet set) {
  const auto down = static_cast<int64_t>(row_blocks.size());
  const int32_t columns = problem.out.columns;
  const int width = block_width(problem, row_blocks);
  const int32_t across = ceil_div(columns, width);

  const bool has_team = needs_team(down * across, 1);
  const auto scratch = std::make_unique_for_overwrite<Scratch[]>(has_team ? thread_count() : 1);
  parallel_for(set, down * across, 1, [&](int64_t index) {
    Block block = row_blocks[index / across];
    block.column = static_cast<int32_t>(index % across) * width;
    block.columns = std::min(columns - block.column, width);
    const MGroupedGemm part = problem_of(block);
    Scratch& own = scratch[has_team ? index_in_team() : 0];
    multiply_block(set, part, block, own);
    store(part, block, own);
  });
  if (problem.zero_tail) zero_spare_rows(problem);
}

}  // namespace

void run(const MGroupedGemm& problem, InstructionSet set) {
  multiply(problem, split_rows(problem.groups), [&](Block&) { return problem; }, set);
}

void run(const KGroupedGemm& problem, InstructionSet set) {
  const auto problem_of = [&](Block& block) {
    return one_group(problem, std::exchange(block.group, 0));
  };
  multiply(problem, split_rows(KGrouped::output_rows(problem)), problem_of, set);
}

}  // namespace ragtile::cpu
