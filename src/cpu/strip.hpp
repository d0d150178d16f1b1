// Decodes a few rows of weights, one k block deep, with the rows along a vector's lanes.
#pragma once

#include <cstring>

#include "cpu/rows.hpp"
#include "ops/gemm.hpp"

namespace ragtile::cpu {

// Fills `strip[k][kColumns]`. The scale of a 128 x 128 block is left to the caller, as is a global
// scale, so that each value has few enough bits for its products to be exact.
template <class Format, int kColumns>
void decode_strip(const QuantizedView& weights, int32_t matrix, int32_t first_row, int k_block,
                  float* strip) {
  using Element = typename Format::Element;
  constexpr int kBytes = kBlockK / Element::kPerByte;
  constexpr int kWords = kBytes / 4;
  constexpr int kPerWord = 4 * Element::kPerByte;

  // Lanes run along N but the weights along K. Transposing a word of codes at a time, and only then
  // decoding, takes a fraction of the moves.
  alignas(64) uint32_t words[kWords][kColumns];
  for (int column = 0; column < kColumns; ++column) {
    const Coordinate place{matrix, first_row + column, k_block * kBytes};
    const int count = count_inside(weights.data, place, kBytes);
    const auto* codes = weights.data.at<uint8_t>(place.matrix, place.row, place.column);
    uint8_t padded[kBytes];
    if (count < kBytes) {
      std::fill(std::copy_n(codes, count, padded), padded + kBytes, 0);
      codes = padded;
    } else {
      __builtin_prefetch(codes + kBytes, 0, 2);
      __builtin_prefetch(codes + kBytes + 64, 0, 2);
    }
#pragma GCC unroll 32
    for (int word = 0; word < kWords; ++word) {
      std::memcpy(&words[word][column], codes + 4 * word, 4);
    }
  }
  const int flip = Element::kPerByte == 2 && weights.high_first ? 1 : 0;
  for (int word = 0; word < kWords; ++word) {
#pragma GCC unroll 8
    for (int i = 0; i < kPerWord; ++i) {
      float* const decoded = &strip[(kPerWord * word + i) * kColumns];
#pragma omp simd
      for (int column = 0; column < kColumns; ++column) {
        decoded[column] = Element::decode(words[word][column] >> 32 / kPerWord * (i ^ flip));
      }
    }
  }

  if constexpr (Format::kBlockRows == 1) {
    constexpr int kWidth = Format::kBlockColumns;
    const int rows = std::min(weights.data.rows - first_row, kColumns);
    const int depth = std::min(weights.columns - k_block * kBlockK, kBlockK);
    for (int first = 0; first < depth; first += kWidth) {
      const int block = (k_block * kBlockK + first) / kWidth;
      typename Format::Scale scales[kColumns] = {};
      for (int i = 0; i < rows; ++i)
        scales[i] = *weights.scale_at<Format>(matrix, first_row + i, block);
      float effective_scales[kColumns];
      for (int i = 0; i < kColumns; ++i) effective_scales[i] = scales[i].value();
      for (int k = first; k < first + kWidth; ++k) {
#pragma omp simd
        for (int i = 0; i < kColumns; ++i) strip[k * kColumns + i] *= effective_scales[i];
      }
    }
  }
}

}  // namespace ragtile::cpu
