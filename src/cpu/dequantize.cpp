#include <array>

#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {
namespace {

template <class Format, class Output>
void dequantize_chunk(const DequantizeProblem& problem, Coordinate start) {
  using Element = typename Format::Element;
  constexpr int kWidth = Format::kBlockColumns;
  const QuantizedView q = problem.q;  // a copy, which no store below can change
  const int blocks = ceil_div(count_inside(problem.out, start, kChunkColumns), kWidth);

  alignas(64) std::array<float, kChunkColumns> buffer;
  float* const values = buffer.data();
  const int even_shift = q.high_first ? 4 : 0;
  const Coordinate first_byte{start.matrix, start.row, start.column / Element::kPerByte};
  const int bytes = visit_row<uint8_t>(
      q.data, first_byte, kChunkColumns / Element::kPerByte, [=](int i, uint32_t byte) {
        if constexpr (Element::kPerByte == 1) {
          values[i] = Element::decode(byte);
        } else {
          values[2 * i] = Element::decode(byte >> even_shift);
          values[2 * i + 1] = Element::decode(byte >> (4 - even_shift));
        }
      });
  std::fill(values + bytes * Element::kPerByte, values + blocks * kWidth, 0.0F);

  std::array<typename Format::Scale, kChunkColumns / kWidth> scales;
  for (int block = 0; block < blocks; ++block) {
    scales[block] = *q.scale_at<Format>(start.matrix, start.row / Format::kBlockRows,
                                        start.column / kWidth + block);
  }
  const auto context = q.context<Format>(start.matrix, start.row);
  std::array<float, kChunkColumns / kWidth> effective_scales;
  for (int block = 0; block < blocks; ++block)
    effective_scales[block] = Format::effective_scale(scales[block], context);
  for (int block = 0; block < blocks; ++block) {
#pragma omp simd
    for (int i = 0; i < kWidth; ++i) values[block * kWidth + i] *= effective_scales[block];
  }
  write_floats<Output>(problem.out, start, kChunkColumns, values);
}

}  // namespace

void run(const DequantizeProblem& problem, InstructionSet set) {
  const View& out = problem.out;
  const Chunks chunks{out.matrices, out.rows, ceil_div(out.columns, kChunkColumns)};
  visit_format_and_float(
      problem.q.format, out.dtype, [&]<class Format, class Output>(Format, Output) {
        parallel_for(set, chunks.count(), kChunksPerTurn, [&](auto, int64_t index) {
          dequantize_chunk<Format, Output>(problem, chunks[index]);
        });
      });
}

}  // namespace ragtile::cpu
