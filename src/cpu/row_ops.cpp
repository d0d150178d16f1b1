#include <numeric>
#include <utility>
#include <vector>

#include "cpu/chunk_quantizer.hpp"
#include "cpu/parallel.hpp"
#include "cpu/vectors.hpp"
#include "ops/dense/route.hpp"

namespace ragtile::cpu {
namespace {

struct LoneThread {
  using Vectors = cpu::Vectors;
  static constexpr int kSize = 1;

  int member = 0;

  static auto sum(auto value) { return value; }
};

template <class Op, class Task>
void for_each_vector(const Op& op, const View& extent, InstructionSet set, Task task) {
  const Chunks vectors{1, extent.rows, ceil_div(extent.columns, Vectors::kLength),
                       Vectors::kLength};
  parallel_for(set, vectors.count(), kChunksPerTurn, [&](int64_t index) {
    if (!leaves_out(op, vectors[index].row)) task(vectors[index].row, vectors[index].column);
  });
}

template <QuantizingRowOp Op>
void store_codes(const Op& op, int32_t source, int32_t column, const uint8_t* codes, float scale) {
  op.for_each_target(source, [&](int32_t row) {
    visit_row<uint8_t>(op.rows.data, {0, row, column}, Vectors::kLength,
                       [&](int i, uint8_t& code) { code = codes[i]; });
    *op.rows.scales.template at<float>(0, row, column / Vectors::kLength) = scale;
  });
}

// Reads the row twice, first for its amax.
template <QuantizingRowOp Op>
void quantize_token(const Op& op, int32_t source) {
  const int32_t columns = op.rows.data.columns;
  float values[Vectors::kLength];
  uint32_t amax = 0;
  for (int32_t column = 0; column < columns; column += Vectors::kLength) {
    op.template read<Vectors>(source, column, values);
    for (int i = 0; i < min(columns - column, Vectors::kLength); ++i)
      amax = max(amax, magnitude_bits(values[i]));
  }
  const float scale = formats::block_scale<formats::Fp8_1x128>(float_of(amax), {}).value();
  for (int32_t column = 0; column < columns; column += Vectors::kLength) {
    op.template read<Vectors>(source, column, values);
    uint8_t codes[Vectors::kLength] = {};
    if (formats::can_divide_by(scale)) {
#pragma omp simd
      for (int i = 0; i < Vectors::kLength; ++i)
        codes[i] = formats::E4M3::encode(values[i] / scale);
    }
    store_codes(op, source, column, codes, scale);
  }
}

}  // namespace

template <RowOp Op>
void run(const Op& op, InstructionSet set) {
  for_each_vector(op, op.extent(), set,
                  [&](int32_t row, int32_t column) { op.template compute<Vectors>(row, column); });
}

template void run(const Scatter&, InstructionSet);
template void run(const CodeScatter&, InstructionSet);
template void run(const Convert&, InstructionSet);
template void run(const Combine&, InstructionSet);
template void run(const SplitFloats&, InstructionSet);
template void run(const Gate&, InstructionSet);
template void run(const WeightScatter&, InstructionSet);
template void run(const RouterGradient&, InstructionSet);
template void run(const PackFactor&, InstructionSet);
template void run(const AddRows&, InstructionSet);

void run(const Sort& op, InstructionSet) {
  std::vector<int32_t> counts(op.ids.experts);
  for (uint32_t slot = 0; slot < op.ids.slots(); ++slot) {
    if (const int32_t expert = op.ids.expert_at(slot); expert != kNoExpert) ++counts[expert];
  }
  // Each end starts at its expert's first row, and advances as the rows are assigned.
  std::exclusive_scan(counts.begin(), counts.end(), op.ends, 0);
  for (uint32_t slot = 0; slot < op.ids.slots(); ++slot) {
    const int32_t expert = op.ids.expert_at(slot);
    op.rows[slot] = expert == kNoExpert ? expert : op.ends[expert]++;
    if (op.tokens != nullptr && expert != kNoExpert)
      op.tokens[op.rows[slot]] = op.ids.token_of(slot);
  }
}

template <QuantizingRowOp Op>
void run(const Op& op, InstructionSet set) {
  static_assert(Vectors::kLength == formats::Fp8_1x128::kBlockColumns);
  if (op.rows.is_per_token()) {
    const int turn = max(kChunksPerTurn / max(op.rows.scales.columns, 1), 1);
    return parallel_for(set, op.source().rows, turn, [&](int64_t index) {
      const auto row = static_cast<int32_t>(index);
      if (!leaves_out(op, row)) quantize_token(op, row);
    });
  }
  for_each_vector(op, op.source(), set, [&](int32_t source, int32_t column) {
    float values[Vectors::kLength];
    op.template read<Vectors>(source, column, values);
    uint8_t codes[Vectors::kLength];
    float scale = 0;
    const auto row_of = [](void* data, ragtile_dtype dtype, int32_t columns) {
      return View{data, dtype, 1, 1, columns, 0, 0, 1};
    };
    const QuantizeProblem block{row_of(values, RAGTILE_DTYPE_FLOAT32, Vectors::kLength),
                                {.data = row_of(codes, RAGTILE_DTYPE_FLOAT8_E4M3, Vectors::kLength),
                                 .scales = row_of(&scale, RAGTILE_DTYPE_FLOAT32, 1)}};
    ChunkQuantizer<formats::Fp8_1x128, formats::Float32>(block, {}).run();
    store_codes(op, source, column, codes, scale);
  });
}

template void run(const QuantizingScatter&, InstructionSet);
template void run(const QuantizingConvert&, InstructionSet);
template void run(const QuantizingGate&, InstructionSet);

template <TeamOp Op>
void run(const Op& op, InstructionSet set) {
  parallel_for(set, op.items(), kChunksPerTurn,
               [&](int64_t item) { op.compute(static_cast<int32_t>(item), LoneThread{}); });
}

template void run(const MergeRuns&, InstructionSet);
template void run(const BiasProducts&, InstructionSet);

}  // namespace ragtile::cpu
