#pragma once

#include <array>

#include "cpu/rows.hpp"
#include "plan/problems.hpp"

namespace ragtile::cpu {

// One row of blocks, kChunkColumns wide. Each step is a loop of its own, so that each vectorizes.
template <class Format, class Input>
class ChunkQuantizer {
  static constexpr int kWidth = Format::kBlockColumns;
  static constexpr int kMostBlocks = kChunkColumns / kWidth;

 public:
  // The row of `start` counts blocks.
  ChunkQuantizer(const plan::QuantizeProblem& problem, Place start)
      : problem_(problem),
        start_(start),
        blocks_(std::min(problem.out.scales.columns - start.column / kWidth, kMostBlocks)) {}

  void run() {
    for (int row = 0; row < Format::kBlockRows; ++row) {
      read(row);
      raise_largest();
    }
    write_scales();
    for (int row = 0; row < Format::kBlockRows; ++row) {
      if (Format::kBlockRows > 1) read(row);
      divide();
      write_codes(row);
    }
  }

 private:
  [[nodiscard]] Place place(int row, int column) const {
    return {start_.matrix, start_.row * Format::kBlockRows + row, column};
  }

  void read(int row) {
    read_floats<Input>(problem_.x, place(row, start_.column), blocks_ * kWidth, values_.data());
  }

  void raise_largest() {
    for (int block = 0; block < blocks_; ++block) {
      uint32_t largest = largest_[block];
#pragma omp simd reduction(max : largest)
      for (int i = 0; i < kWidth; ++i) {
        largest = greater(largest, magnitude_bits(values_[block * kWidth + i]));
      }
      largest_[block] = largest;
    }
  }

  void write_scales() {
    const plan::QuantizedView out = problem_.out;  // a copy, which no store below can change
    const auto context = out.context<Format>(start_.matrix, problem_.pow2_scales);
    const int blocks = blocks_;
    for (int block = 0; block < blocks; ++block) {
      scales_[block] = formats::block_scale<Format>(float_of(largest_[block]), context);
      steps_[block] = Format::step(scales_[block], context);
    }
    for (int block = 0; block < blocks; ++block) {
      *out.scale_at<Format>(start_.matrix, start_.row, start_.column / kWidth + block) =
          scales_[block];
    }
  }

  void divide() {
    for (int block = 0; block < blocks_; ++block) {
      float* const values = &values_[block * kWidth];
      const float step = steps_[block];
      if (!formats::can_divide_by(step)) {
        std::fill_n(values, kWidth, 0.0F);
        continue;
      }
#pragma omp simd
      for (int i = 0; i < kWidth; ++i) values[i] /= step;
    }
  }

  void write_codes(int row) {
    using Element = typename Format::Element;
    const plan::View& data = problem_.out.data;
    const Place first = place(row, start_.column / Element::kPerByte);
    const float* const values = values_.data();
    const int even_shift = problem_.out.high_first ? 4 : 0;
    visit_row<uint8_t>(
        data, first, blocks_ * kWidth / Element::kPerByte, [=](int i, uint8_t& byte) {
          if constexpr (Element::kPerByte == 1) {
            byte = Element::encode(values[i]);
          } else {
            byte = Element::encode(values[2 * i]) << even_shift | Element::encode(values[2 * i + 1])
                                                                      << (4 - even_shift);
          }
        });
  }

  alignas(64) std::array<float, kChunkColumns> values_;
  const plan::QuantizeProblem& problem_;
  Place start_;
  int blocks_;
  std::array<uint32_t, kMostBlocks> largest_{};
  std::array<typename Format::Scale, kMostBlocks> scales_;
  std::array<float, kMostBlocks> steps_;
};

}  // namespace ragtile::cpu
