#include <array>
#include <atomic>

#include "cpu/chunk_quantizer.hpp"
#include "cpu/parallel.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {
namespace {

template <class Input>
float finite_amax(const View& x, InstructionSet set) {
  std::atomic<uint32_t> amax = 0;
  const Chunks chunks{x.matrices, x.rows, ceil_div(x.columns, kChunkColumns)};
  parallel_for(set, chunks.count(), kChunksPerTurn, [&](int64_t index) {
    const Coordinate start = chunks[index];
    std::array<float, kChunkColumns> values;
    const int count = count_inside(x, start, kChunkColumns);
    read_floats<Input>(x, start, count, values.data());
    // In one loop, these two would not vectorize.
    for (int i = 0; i < count; ++i) values[i] = float_of(formats::finite_magnitude_bits(values[i]));
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits = max(bits, bits_of(values[i]));
    uint32_t seen = amax.load(std::memory_order_relaxed);
    while (seen < bits && !amax.compare_exchange_weak(seen, bits)) {
    }
  });
  return float_of(amax);
}

template <class Input>
void find_global_scales(const QuantizeProblem& problem, InstructionSet set) {
  const DefaultFloatMode mode;
  for (int32_t index = 0; index < problem.global_scales(); ++index) {
    float& scale = *problem.out.global_scale.at<float>(0, 0, index);
    if (problem.find == Find::kZeros && scale != 0) continue;
    scale = formats::Nvfp4::default_global_scale(finite_amax<Input>(problem.served_by(index), set),
                                                 problem.search);
  }
}

}  // namespace

void run(const QuantizeProblem& problem, InstructionSet set) {
  if (problem.find != Find::kNone) {
    visit_float(problem.x.dtype,
                [&]<class Input>(Input) { find_global_scales<Input>(problem, set); });
  }
  visit_format_and_float(
      problem.out.format, problem.x.dtype, [&]<class Format, class Input>(Format, Input) {
        // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
        const View& scales = problem.out.scales;
        const Chunks chunks{scales.matrices, scales.rows,
                            ceil_div(scales.columns, kChunkColumns / Format::kBlockColumns)};
        parallel_for(
            set, chunks.count(), ceil_div(kChunksPerTurn, Format::kBlockRows),
            [&](int64_t index) { ChunkQuantizer<Format, Input>(problem, chunks[index]).run(); });
      });
}

}  // namespace ragtile::cpu
