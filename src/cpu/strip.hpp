// Decodes a few rows of weights, one k block deep, with the rows along a vector's lanes.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/rows.hpp"
#include "formats/folded_mxfp4.hpp"
#include "ops/gemm.hpp"

namespace ragtile::cpu {

template <class Element>
float decode_element(uint32_t bits) {
  if constexpr (std::is_same_v<Element, formats::BFloat16>) {
    return float_of(bits << 16);
  } else {
    return Element::decode(bits);
  }
}

// Fills `strip[k][kColumns]`.
template <class Format, int kColumns>
void decode_codes(const QuantizedView& weights, int32_t matrix, int32_t first_row, int k_block,
                  float* strip) {
  constexpr int kBytes = formats::bytes_of<Format>(kBlockK);
  constexpr int kWords = kBytes / 4;
  constexpr int kPerWord = formats::elements_in<Format>(4);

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
      for (int ahead = 0; ahead < max(kBytes, 128); ahead += 64)
        __builtin_prefetch(codes + kBytes + ahead, 0, 2);
    }
#pragma GCC unroll 32
    for (int word = 0; word < kWords; ++word) {
      std::memcpy(&words[word][column], codes + 4 * word, 4);
    }
  }
  const int flip = kPerWord == 8 && weights.high_first ? 1 : 0;
  for (int word = 0; word < kWords; ++word) {
#pragma GCC unroll 8
    for (int i = 0; i < kPerWord; ++i) {
      float* const decoded = &strip[(kPerWord * word + i) * kColumns];
#pragma omp simd
      for (int column = 0; column < kColumns; ++column) {
        decoded[column] = decode_element<typename Format::Element>(words[word][column] >>
                                                                   32 / kPerWord * (i ^ flip));
      }
    }
  }
}

template <int kColumns, int kBlockColumns>
void multiply_block(float* strip, int block, const float (&factors)[kColumns]) {
  for (int k = block * kBlockColumns; k < (block + 1) * kBlockColumns; ++k) {
#pragma omp simd
    for (int i = 0; i < kColumns; ++i) strip[k * kColumns + i] *= factors[i];
  }
}

// One k block of a few weight rows. Each value has few enough bits for its products to be exact, so
// what would add bits is left in `scales`.
template <int kColumns>
class Strip {
 public:
  Strip(const QuantizedView& weights, int32_t matrix, int32_t first_row, int k_block, float* values)
      : weights_(weights),
        matrix_(matrix),
        first_row_(first_row),
        rows_(std::min(weights.data.rows - first_row, kColumns)),
        k_block_(k_block),
        values_(values) {}

  template <class Rows, class Format>
  void decode(Rows rows, Format format) {
    decode_codes<Format, kColumns>(weights_, matrix_, first_row_, k_block_, values_);
    apply_scales(rows, format);
  }

  alignas(64) float scales[kColumns] = {};

 private:
  void apply_scales(formats::Fp8_1x128, formats::Fp8_128x128 format) {
    const int block_row = first_row_ / format.kBlockRows;
    std::fill_n(scales, kColumns, *weights_.scales.at<float>(matrix_, block_row, k_block_));
  }

  void apply_scales(formats::Fp8_1x128, formats::Fp8_1x128) {
    for (int i = 0; i < rows_; ++i)
      scales[i] = *weights_.scales.at<float>(matrix_, first_row_ + i, k_block_);
  }

  void apply_scales(formats::BFloat16, formats::Plain) { std::fill_n(scales, kColumns, 1.0F); }

  template <class Format>
  void apply_scales(formats::BFloat16, Format) {
    for (int block = 0; block < blocks<Format>(); ++block) {
      typename Format::Scale codes[kColumns] = {};
      read_scales<Format>(block, codes);
      if constexpr (formats::HasZeroPoints<Format>) subtract_zero_points<Format>(block, codes);
      float factors[kColumns];
      for (int i = 0; i < kColumns; ++i) factors[i] = Format::effective_scale(codes[i], {});
      multiply_block<kColumns, Format::kBlockColumns>(values_, block, factors);
    }
    for (int i = 0; i < rows_; ++i)
      scales[i] = weights_.context<Format>(matrix_, first_row_ + i).global_scale;
  }

  template <class Format>
  void subtract_zero_points(int block, const typename Format::Scale (&grids)[kColumns]) {
    float zeros[kColumns];
    for (int i = 0; i < kColumns; ++i) zeros[i] = grids[i].zero;
    for (int k = block * Format::kBlockColumns; k < (block + 1) * Format::kBlockColumns; ++k) {
#pragma omp simd
      for (int i = 0; i < kColumns; ++i) values_[k * kColumns + i] -= zeros[i];
    }
  }

  void apply_scales(formats::Fp8_1x128, formats::Mxfp4) {
    using formats::E4M3;
    using formats::FoldedMxfp4;
    using formats::Mxfp4;
    formats::E8M0 exponents[FoldedMxfp4::kBlocks][kColumns] = {};
    formats::E8M0 greatest[kColumns] = {};
    for (int block = 0; block < blocks<Mxfp4>(); ++block) {
      read_scales<Mxfp4>(block, exponents[block]);
      for (int i = 0; i < kColumns; ++i)
        greatest[i].code = std::max(greatest[i].code, exponents[block][i].code);
    }
    leave_out_zero_blocks(exponents, greatest);
    for (int i = 0; i < kColumns; ++i) scales[i] = FoldedMxfp4::scale(greatest[i]);
    for (int block = 0; block < blocks<Mxfp4>(); ++block) {
      float factors[kColumns];
      bool is_exact = true;
      for (int i = 0; i < kColumns; ++i) {
        const int below = greatest[i].code - exponents[block][i].code;
        factors[i] = FoldedMxfp4::code_factor(below);
        is_exact &= below <= FoldedMxfp4::kMostExact;
      }
      multiply_block<kColumns, Mxfp4::kBlockColumns>(values_, block, factors);
      if (is_exact) continue;
      constexpr int kValues = Mxfp4::kBlockColumns * kColumns;
      for (int i = block * kValues; i < (block + 1) * kValues; ++i)
        values_[i] = E4M3::decode(E4M3::encode(values_[i]));
    }
  }

  void leave_out_zero_blocks(formats::E8M0 (&exponents)[formats::FoldedMxfp4::kBlocks][kColumns],
                             formats::E8M0 (&greatest)[kColumns]) const {
    using formats::FoldedMxfp4;
    bool is_inexact = false;
    for (const auto& block : exponents) {
      for (int i = 0; i < kColumns; ++i)
        is_inexact |=
            block[i].code != 0 && greatest[i].code - block[i].code > FoldedMxfp4::kMostExact;
    }
    for (int i = 0; is_inexact && i < rows_; ++i) {
      uint32_t word = 0;
      for (int block = 0; block < FoldedMxfp4::kBlocks; ++block)
        word |= exponents[block][i].code << 8 * block;
      word = FoldedMxfp4::without_zero_blocks(word, weights_, matrix_, first_row_ + i, k_block_);
      greatest[i] = {};
      for (auto& block : exponents) {
        block[i].code = static_cast<uint8_t>(std::exchange(word, word >> 8));
        greatest[i].code = std::max(greatest[i].code, block[i].code);
      }
    }
  }

  // How many blocks of each row this k block has.
  template <class Format>
  [[nodiscard]] int blocks() const {
    return ceil_div(std::min(weights_.columns - k_block_ * kBlockK, kBlockK),
                    Format::kBlockColumns);
  }

  template <class Format>
  void read_scales(int block, typename Format::Scale (&codes)[kColumns]) const {
    const int column = k_block_ * kBlockK / Format::kBlockColumns + block;
    for (int i = 0; i < rows_; ++i)
      codes[i] = weights_.load_scale<Format>(matrix_, first_row_ + i, column);
  }

  const QuantizedView& weights_;
  int32_t matrix_;
  int32_t first_row_;
  int rows_;
  int k_block_;
  float* values_;
};

}  // namespace ragtile::cpu
