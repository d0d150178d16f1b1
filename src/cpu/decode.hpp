#pragma once

#include <array>

#include "cpu/rows.hpp"
#include "formats/quantized_view.hpp"

namespace ragtile::cpu {

// Of the kCount values, those past the row's end mean nothing. `q` is a copy, which no store can
// change.
template <class Format, int kCount>
void decode_floats(const QuantizedView q, Coordinate start, float* const values) {
  using Element = typename Format::Element;
  constexpr int kWidth = Format::kBlockColumns;
  const int blocks = ceil_div(min(q.columns - start.column, kCount), kWidth);

  const int even_shift = q.high_first ? 4 : 0;
  const Coordinate first_byte{start.matrix, start.row, start.column / Element::kPerByte};
  const int bytes =
      visit_row<uint8_t>(q.data, first_byte, kCount / Element::kPerByte, [=](int i, uint32_t byte) {
        if constexpr (Element::kPerByte == 1) {
          values[i] = Element::decode(byte);
        } else {
          values[2 * i] = Element::decode(byte >> even_shift);
          values[2 * i + 1] = Element::decode(byte >> (4 - even_shift));
        }
      });
  std::fill(values + bytes * Element::kPerByte, values + blocks * kWidth, 0.0F);

  std::array<typename Format::Scale, kCount / kWidth> scales{};
  for (int block = 0; block < blocks; ++block) {
    scales[block] = q.load_scale<Format>(start.matrix, start.row / Format::kBlockRows,
                                         start.column / kWidth + block);
  }
  const auto context = q.context<Format>(start.matrix, start.row);
  std::array<float, kCount / kWidth> effective_scales{};
  for (int block = 0; block < blocks; ++block)
    effective_scales[block] = formats::decoding_scale<Format>(scales[block], context);
  for (int block = 0; block < blocks; ++block) {
#pragma omp simd
    for (int i = block * kWidth; i < (block + 1) * kWidth; ++i)
      values[i] =
          formats::less_zero_point<Format>(values[i], scales[block]) * effective_scales[block];
  }
}

}  // namespace ragtile::cpu
