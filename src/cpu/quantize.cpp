#include <array>
#include <atomic>

#include "cpu/chunk_quantizer.hpp"
#include "cpu/parallel.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {
namespace {

template <class Input>
void find_global_scale(const QuantizeProblem& problem, InstructionSet set) {
  const View& x = problem.x;
  const View& scales = problem.out.global_scale;
  for (int32_t matrix = 0; matrix < x.matrices; ++matrix) *scales.at<float>(0, 0, matrix) = 0;

  const Chunks chunks{x.matrices, x.rows, ceil_div(x.columns, kChunkColumns)};
  parallel_for(set, chunks.count(), kChunksPerTurn, [&](auto, int64_t index) {
    const Coordinate start = chunks[index];
    std::array<float, kChunkColumns> values;
    const int count = count_inside(x, start, kChunkColumns);
    read_floats<Input>(x, start, count, values.data());
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits = max(bits, formats::finite_magnitude_bits(values[i]));

    const std::atomic_ref amax(*scales.at<float>(0, 0, start.matrix));
    float seen = amax.load(std::memory_order_relaxed);
    while (bits_of(seen) < bits && !amax.compare_exchange_weak(seen, float_of(bits))) {
    }
  });

  const DefaultFloatMode mode;
  for (int32_t matrix = 0; matrix < x.matrices; ++matrix) {
    float& scale = *scales.at<float>(0, 0, matrix);
    scale = formats::Nvfp4::default_global_scale(scale, problem.search);
  }
}

}  // namespace

void run(const QuantizeProblem& problem, InstructionSet set) {
  if (problem.find_global_scale) {
    visit_float(problem.x.dtype,
                [&]<class Input>(Input) { find_global_scale<Input>(problem, set); });
  }
  visit_format_and_float(
      problem.out.format, problem.x.dtype, [&]<class Format, class Input>(Format, Input) {
        // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
        const View& scales = problem.out.scales;
        const Chunks chunks{scales.matrices, scales.rows,
                            ceil_div(scales.columns, kChunkColumns / Format::kBlockColumns)};
        parallel_for(set, chunks.count(), ceil_div(kChunksPerTurn, Format::kBlockRows),
                     [&](auto, int64_t index) {
                       ChunkQuantizer<Format, Input>(problem, chunks[index]).run();
                     });
      });
}

}  // namespace ragtile::cpu
