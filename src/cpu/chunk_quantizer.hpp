#pragma once

#include <array>

#include "cpu/rows.hpp"
#include "cpu/scale_search.hpp"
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
      if constexpr (!formats::HasZeroPoints<Format>) update_amax();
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

  [[nodiscard]] formats::Reach reach_of(int block) const {
    uint32_t below = 0;
    uint32_t above = 0;
#pragma omp simd reduction(max : below, above)
    for (int i = 0; i < kWidth; ++i) {
      below = max(below, formats::Reach::bits_below(values_[block * kWidth + i]));
      above = max(above, formats::Reach::bits_above(values_[block * kWidth + i]));
    }
    return {float_of(below), float_of(above)};
  }

  void write_scales() {
    const QuantizedView out = problem_.out;  // a copy, which no store below can change
    const auto context = out.context<Format>(start_.matrix, 0, problem_.pow2_scales);
    const int blocks = blocks_;
    for (int block = 0; block < blocks; ++block) {
      if constexpr (formats::HasZeroPoints<Format>) {
        scales_[block] = Format::Scale::spanning(reach_of(block), context.symmetric);
      } else {
        scales_[block] = formats::block_scale<Format>(float_of(amax_[block]), context);
      }
    }
    if constexpr (formats::Searchable<Format>) {
      if (problem_.search) search_scales(context);
    }
    for (int block = 0; block < blocks; ++block) {
      effective_scales_[block] = Format::effective_scale(scales_[block], context);
    }
    for (int block = 0; block < blocks; ++block) {
      out.store_scale<Format>(start_.matrix, start_.row, start_.column / kWidth + block,
                              scales_[block]);
    }
  }

  void search_scales(formats::ScaleContext context) {
    using Search = LaneSearch<Format>;
    const int blocks = round_up(blocks_, Search::kBlocks);
    std::fill(values_.begin() + blocks_ * kWidth, values_.begin() + blocks * kWidth, 0.0F);
    std::fill(scales_.begin() + blocks_, scales_.begin() + blocks, typename Format::Scale{});
    const bool is_weighted = problem_.importance.present();
    for (int first = 0; first < blocks; first += Search::kBlocks) {
      alignas(64) float importance[kSearchColumns];
      if (is_weighted) {
        read_floats<formats::Float32>(problem_.importance,
                                      {0, start_.matrix, start_.column + first * kWidth},
                                      kSearchColumns, importance);
      }
      Search search(&values_[first * kWidth], is_weighted ? importance : nullptr, &scales_[first],
                    context);
      if constexpr (formats::HasZeroPoints<Format>) {
        formats::Reach reaches[Search::kBlocks];
        for (int block = 0; block < Search::kBlocks; ++block)
          reaches[block] = reach_of(first + block);
        search.search_grids(reaches);
      } else {
        search.search_codes();
      }
    }
  }

  void divide() {
    for (int block = 0; block < blocks_; ++block) {
      float* const values = &values_[block * kWidth];
      const float effective_scale = effective_scales_[block];
      if (formats::can_divide_by(effective_scale)) {
#pragma omp simd
        for (int i = 0; i < kWidth; ++i) values[i] /= effective_scale;
      } else {
        std::fill_n(values, kWidth, 0.0F);
      }
      if constexpr (formats::HasZeroPoints<Format>) {
        const float zero = scales_[block].zero;
#pragma omp simd
        for (int i = 0; i < kWidth; ++i) values[i] += zero;
      }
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
