#pragma once

#include <array>
#include <functional>

#include "cpu/rows.hpp"
#include "formats/scale_search.hpp"
#include "ops/quantize.hpp"

namespace ragtile::cpu {

// One row of blocks, kChunkColumns wide. Each pass is a loop of its own, so that each vectorizes.
template <class Format, class Input>
class ChunkQuantizer {
  static constexpr int kWidth = Format::kBlockColumns;
  static constexpr int kMostBlocks = kChunkColumns / kWidth;

 public:
  // The row of `start` counts blocks.
  ChunkQuantizer(const QuantizeProblem& problem, Coordinate start)
      : problem_(problem),
        start_(start),
        blocks_(std::min(problem.out.scales.columns - start.column / kWidth, kMostBlocks)) {}

  void run() {
    for (int row = 0; row < Format::kBlockRows; ++row) {
      read(row);
      update_amax();
    }
    write_scales();
    for (int row = 0; row < Format::kBlockRows; ++row) {
      if (Format::kBlockRows > 1) read(row);
      divide();
      write_codes(row);
    }
  }

 private:
  [[nodiscard]] Coordinate place(int row, int column) const {
    return {start_.matrix, start_.row * Format::kBlockRows + row, column};
  }

  void read(int row) {
    read_floats<Input>(problem_.x, place(row, start_.column), blocks_ * kWidth, values_.data());
  }

  void update_amax() {
    for (int block = 0; block < blocks_; ++block) {
      uint32_t amax = amax_[block];
#pragma omp simd reduction(max : amax)
      for (int i = 0; i < kWidth; ++i) {
        amax = max(amax, magnitude_bits(values_[block * kWidth + i]));
      }
      amax_[block] = amax;
    }
  }

  void write_scales() {
    const QuantizedView out = problem_.out;  // a copy, which no store below can change
    const auto context = out.context<Format>(start_.matrix, 0, problem_.pow2_scales);
    const int blocks = blocks_;
    for (int block = 0; block < blocks; ++block) {
      scales_[block] = formats::block_scale<Format>(float_of(amax_[block]), context);
    }
    if constexpr (formats::Searchable<Format>) {
      if (problem_.search) search_scales(context);
    }
    for (int block = 0; block < blocks; ++block) {
      effective_scales_[block] = Format::effective_scale(scales_[block], context);
    }
    for (int block = 0; block < blocks; ++block) {
      *out.scale_at<Format>(start_.matrix, start_.row, start_.column / kWidth + block) =
          scales_[block];
    }
  }

  void search_scales(formats::ScaleContext context) {
    alignas(64) std::array<float, kChunkColumns> importance;
    if (problem_.importance.present()) {
      read_floats<formats::Float32>(problem_.importance, {0, start_.matrix, start_.column},
                                    blocks_ * kWidth, importance.data());
    } else {
      importance.fill(1);
    }
    for (int block = 0; block < blocks_; ++block) {
      scales_[block] =
          formats::searched_scale<Format, kWidth>(scales_[block], context, &values_[block * kWidth],
                                                  &importance[block * kWidth], std::identity{});
    }
  }

  void divide() {
    for (int block = 0; block < blocks_; ++block) {
      float* const values = &values_[block * kWidth];
      const float effective_scale = effective_scales_[block];
      if (!formats::can_divide_by(effective_scale)) {
        std::fill_n(values, kWidth, 0.0F);
        continue;
      }
#pragma omp simd
      for (int i = 0; i < kWidth; ++i) values[i] /= effective_scale;
    }
  }

  void write_codes(int row) {
    using Element = typename Format::Element;
    const View& data = problem_.out.data;
    const Coordinate first = place(row, start_.column / Element::kPerByte);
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
  const QuantizeProblem& problem_;
  Coordinate start_;
  int blocks_;
  std::array<uint32_t, kMostBlocks> amax_{};
  std::array<typename Format::Scale, kMostBlocks> scales_;
  std::array<float, kMostBlocks> effective_scales_;
};

}  // namespace ragtile::cpu
