#include <array>

#include "cpu/decode.hpp"
#include "cpu/parallel.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {
namespace {

template <class Format, class Output>
void dequantize_chunk(const DequantizeProblem& problem, Coordinate start) {
  alignas(64) std::array<float, kChunkColumns> values;
  decode_floats<Format, kChunkColumns>(problem.q, start, values.data());
  visit_row<Output>(problem.out, start, kChunkColumns, [&](int i, Output& number) {
    number = Output::from(formats::saturated<Output>(values[i]));
  });
}

}  // namespace

void run(const DequantizeProblem& problem, InstructionSet set) {
  const View& out = problem.out;
  const Chunks chunks{out.matrices, out.rows, ceil_div(out.columns, kChunkColumns)};
  visit_format_and_float(problem.q.format, out.dtype,
                         [&]<class Format, class Output>(Format, Output) {
                           parallel_for(set, chunks.count(), kChunksPerTurn, [&](int64_t index) {
                             dequantize_chunk<Format, Output>(problem, chunks[index]);
                           });
                         });
}

}  // namespace ragtile::cpu
