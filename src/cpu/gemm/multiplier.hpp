// Multiplies one block of one group, a strip of weight rows at a time.
#pragma once

#include <cfenv>

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/tiles.hpp"
#include "cpu/gemm/values.hpp"

namespace ragtile::cpu {

template <class Simd>
class Multiplier {
  using Floats = typename Simd::Floats;
  using Sums = typename Tiles<Simd>::Sums;
  static constexpr int kLanes = Simd::kLanes;

 public:
  Multiplier(const MGroupedGemm& problem, const Block& block, Scratch& scratch)
      : problem_(problem), block_(block), scratch_(scratch) {}

  [[gnu::flatten]] void run() {
    if (Simd::kFuses || !multiply_unfused()) multiply();
    store();
  }

 private:
  // Exact products give the same sums with no fused multiply-add. Returns whether all were exact.
  bool multiply_unfused() {
    const QuantizedView& weights = problem_.weights;
    const bool has_long_factors = problem_.a_format == RAGTILE_FORMAT_BFLOAT16 &&
                                  weights.scales.dtype == RAGTILE_DTYPE_FLOAT32;
    if (has_long_factors) return false;
    std::feclearexcept(FE_ALL_EXCEPT);
    fuses_ = false;
    multiply();
    fuses_ = true;
    return std::fetestexcept(FE_UNDERFLOW | FE_OVERFLOW) == 0;
  }

  [[gnu::noinline, gnu::flatten]] void multiply() {
    for (int row = 0; row < block_.rows; ++row)
      std::fill_n(scratch_.accumulator[row], round_up(block_.columns, kLanes), 0.0F);
    // With few rows a pass takes all of K, and so reads the weights in the order of memory.
    const int k_blocks = ceil_div(problem_.a.columns, kBlockK);
    for (first_k_block_ = 0; first_k_block_ < k_blocks; first_k_block_ += depth_) {
      depth_ = std::min(k_blocks - first_k_block_, kRowSlots / block_.rows);
      visit_pair(problem_.formats(), [&]<class Rows, class Format>(Rows, Format) {
        decode_rows<Rows>();
        add_strips<Strip<Rows, Format, kLanes>>();
      });
    }
  }

  template <class Rows>
  [[gnu::noinline, gnu::flatten]] void decode_rows() {
    constexpr bool kIsPlain = std::same_as<Rows, formats::BFloat16>;
    using Element = std::conditional_t<kIsPlain, formats::BFloat16, formats::E4M3>;
    const View rows = problem_.a.with_dense_rows();
    int slot = 0;
    for (int k_block = first_k_block_; k_block < first_k_block_ + depth_; ++k_block) {
      const int32_t column = k_block * kBlockK;
      for (int32_t row = block_.row; row < block_.row + block_.rows; ++row, ++slot) {
        alignas(kCacheLine) float values[kBlockK];
        const bool is_whole = rows.columns - column >= kBlockK;
        is_whole ? read_whole(rows.at<Element>(0, row, column), values)
                 : read_floats<Element>(rows, {0, row, column}, kBlockK, values);
        for (int first = 0; first < kBlockK; first += 8) {
#pragma GCC unroll 8
          for (int k = 0; k < 8; ++k)
            scratch_.rows[slot][first + place_of(k, kChains)] = values[first + k];
        }
        scratch_.row_scales[slot] = kIsPlain ? 1 : *problem_.a_scales.at<float>(0, row, k_block);
      }
    }
  }

  static void read_whole(const auto* elements, float* values) {
#pragma omp simd
    for (int k = 0; k < kBlockK; ++k) values[k] = elements[k].value();
  }

  template <class Strip>
  [[gnu::noinline, gnu::flatten]] void add_strips() {
    for (int column = 0; column < block_.columns; column += kLanes) {
      const Coordinate start{block_.group, block_.column + column, first_k_block_};
      Strip strip(problem_.weights, start);
      Prefetcher<Strip::kBytes, kLanes> prefetcher(problem_.weights.data, start, depth_);
      for (int depth = 0; depth < depth_; ++depth) {
        strip.advance();
        const Tiles<Simd> tiles{scratch_, depth * block_.rows, block_.rows,
                                column,   strip.pieces,        strip.scales};
        if constexpr (requires { typename Simd::Bytes; }) {
          if (!strip.loses_bits()) {
            add_with(typename Simd::template Decoder<Strip>(strip), tiles, prefetcher);
            continue;
          }
        }
        for (int piece = 0; piece < strip.pieces; ++piece) prefetcher.fetch(piece);
        add_portably(strip, tiles);
      }
    }
  }

  // One row meets the weights in registers. More rows share them through the cache.
  void add_with(const auto& decoder, const Tiles<Simd>& tiles, auto& prefetcher) {
    const int64_t pieces = tiles.pieces;
    if (tiles.rows == 1) {
      Sums sums = {};
      const float* row = scratch_.rows[tiles.first_slot];
#pragma GCC unroll 1
      for (int64_t piece = 0; piece < pieces; ++piece, row += kPiece) {
        prefetcher.fetch(piece);
        decoder.decode(piece, [&](int step, int vector, Floats weights) {
          sums[vector] =
              Simd::multiply_add(Simd::repeat(row + step * kChains), weights, sums[vector]);
        });
      }
      return tiles.accumulate(sums, 0);
    }
    // Between tiles, a prefetch overlaps with more arithmetic, if each piece has one.
    const bool is_tall = tiles.rows > (kPieces - 1) * tiles.kMostRows;
    auto* steps = reinterpret_cast<Sums*>(scratch_.weights);
#pragma GCC unroll 1
    for (int64_t piece = 0; piece < pieces; ++piece, steps += kPieceSteps) {
      if (!is_tall) prefetcher.fetch(piece);
      decoder.decode(piece,
                     [&](int step, int vector, Floats weights) { steps[step][vector] = weights; });
    }
    for (int row = 0, piece = 0; row < tiles.rows; row += tiles.kMostRows, ++piece) {
      if (is_tall && piece < pieces) prefetcher.fetch(piece);
      add_tile(tiles, row);
    }
  }

  void add_portably(const auto& strip, const Tiles<Simd>& tiles) {
    for (int row = 0; row < kLanes; ++row) {
      float* const first = &scratch_.weights[row % kChains * kLanes + row / kChains * kChains];
      for (int piece = 0; piece < strip.pieces; ++piece)
        decode_portably(strip, row, piece, first + piece * kPiece * kLanes, kChains * kLanes);
    }
    for (int row = 0; row < tiles.rows; row += tiles.kMostRows)
      fuses_ ? add_tile(tiles, row) : add_tile<Simd::kFuses>(tiles, row);
  }

  void store() {
    if (problem_.bias.present()) {
      float bias[kBlockColumns];
      visit_float(problem_.bias.dtype, [&]<class Number>(Number) {
        read_floats<Number>(problem_.bias, {0, block_.group, block_.column}, block_.columns, bias);
      });
      for (int row = 0; row < block_.rows; ++row) {
        for (int i = 0; i < block_.columns; ++i) scratch_.accumulator[row][i] += bias[i];
      }
    }
    if (problem_.accumulate) {
      for (int row = 0; row < block_.rows; ++row) {
        visit_row<float>(
            problem_.out, {0, block_.row + row, block_.column}, block_.columns,
            [accumulator = scratch_.accumulator[row]](int i, float old) { accumulator[i] += old; });
      }
    }
    visit_float(problem_.out.dtype, [&]<class Out>(Out) {
      for (int row = 0; row < block_.rows; ++row) {
        // Which NaN a sum keeps depends on the instructions.
        visit_row<Out>(problem_.out, {0, block_.row + row, block_.column}, block_.columns,
                       [sums = scratch_.accumulator[row]](int i, Out& number) {
                         number = Out::from(is_nan(sums[i]) ? float_of(kFloatNan) : sums[i]);
                       });
      }
    });
  }

  const MGroupedGemm& problem_;
  Block block_;
  Scratch& scratch_;
  int first_k_block_ = 0;  // of this pass
  int depth_ = 0;          // its k blocks
  bool fuses_ = true;
};

}  // namespace ragtile::cpu
