#include <numeric>
#include <utility>
#include <vector>

#include "cpu/chunk_quantizer.hpp"
#include "cpu/parallel.hpp"
#include "plan/dispatch.hpp"

namespace ragtile::cpu {
namespace {

struct Runs {
  static constexpr int kLength = 128;

  static void load(const plan::View& view, int32_t row, int32_t column, float (&values)[kLength]) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      read_floats<Number>(view, {0, row, column}, kLength, values);
    });
  }

  template <int kRows, class Visitor>
  static void load_each(const plan::View& view, const int32_t (&rows)[kRows], int32_t column,
                        Visitor visit) {
    for (int i = 0; i < kRows; ++i) {
      if (rows[i] == plan::kNoExpert) continue;
      float values[kLength];
      load(view, rows[i], column, values);
      visit(i, values);
    }
  }

  static void round_to_bfloat16(float (&values)[kLength]) {
    for (float& value : values) value = formats::BFloat16::from(value).value();
  }

  static void store(const plan::View& view, int32_t row, int32_t column,
                    const float (&values)[kLength]) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      write_floats<Number>(view, {0, row, column}, kLength, values);
    });
  }
};

template <class Task>
void for_each_run(const plan::View& extent, InstructionSet set, Task task) {
  const Chunks runs{1, extent.rows, ceil_div(extent.columns, Runs::kLength), Runs::kLength};
  parallel_for(set, runs.count(), kChunksPerTurn,
               [&](auto, int64_t index) { task(runs[index].row, runs[index].column); });
}

}  // namespace

template <plan::RunStep Step>
void run(const Step& step, InstructionSet set) {
  for_each_run(step.extent(), set,
               [&](int32_t row, int32_t column) { step.template compute<Runs>(row, column); });
}

template void run(const plan::Scatter&, InstructionSet);
template void run(const plan::Combine&, InstructionSet);
template void run(const plan::Gate&, InstructionSet);
template void run(const plan::GateGradient&, InstructionSet);

void run(const plan::Sort& step, InstructionSet) {
  const auto expert_of = [&](uint32_t slot) {
    const int64_t place = step.place_of(slot);
    const bool wide = step.ids.dtype == RAGTILE_DTYPE_INT64;
    return step.expert_of(wide ? static_cast<const int64_t*>(step.ids.data)[place]
                               : static_cast<const int32_t*>(step.ids.data)[place]);
  };
  std::vector<int32_t> counts(step.experts);
  for (uint32_t slot = 0; slot < step.slots(); ++slot) {
    if (const int32_t expert = expert_of(slot); expert != plan::kNoExpert) ++counts[expert];
  }
  // Each end starts at its expert's first row, and passes its rows as they are dealt.
  std::exclusive_scan(counts.begin(), counts.end(), step.ends, 0);
  for (uint32_t slot = 0; slot < step.slots(); ++slot) {
    const int32_t expert = expert_of(slot);
    step.rows[slot] = expert == plan::kNoExpert ? expert : step.ends[expert]++;
  }
}

template <plan::QuantizingStep Step>
void run(const Step& step, InstructionSet set) {
  static_assert(Runs::kLength == formats::Fp8Rows::kBlockColumns);
  for_each_run(step.source(), set, [&](int32_t source, int32_t column) {
    float values[Runs::kLength];
    step.template read<Runs>(source, column, values);
    uint8_t codes[Runs::kLength];
    float scale = 0;
    const auto row_of = [](void* data, ragtile_dtype dtype, int32_t columns) {
      return plan::View{data, dtype, 1, 1, columns, 0, 0, 1};
    };
    const plan::QuantizeProblem block{
        row_of(values, RAGTILE_DTYPE_FLOAT32, Runs::kLength),
        {.data = row_of(codes, RAGTILE_DTYPE_FLOAT8_E4M3, Runs::kLength),
         .scales = row_of(&scale, RAGTILE_DTYPE_FLOAT32, 1)}};
    ChunkQuantizer<formats::Fp8Rows, formats::Float32>(block, {}).run();
    step.for_each_target(source, [&](int32_t row) {
      visit_row<uint8_t>(step.rows.data, {0, row, column}, Runs::kLength,
                         [&](int i, uint8_t& code) { code = codes[i]; });
      *step.rows.scales.template at<float>(0, row, column / Runs::kLength) = scale;
    });
  });
}

template void run(const plan::QuantizingScatter&, InstructionSet);
template void run(const plan::QuantizingGate&, InstructionSet);

void run(const plan::SlotProducts& step, InstructionSet set) {
  parallel_for(set, step.slots(), kChunksPerTurn, [&](auto, int64_t slot) {
    step.out[slot] = step.partial_sum<Runs>(static_cast<int32_t>(slot), 0, 1);
  });
}

}  // namespace ragtile::cpu
