// Multiplies one block of one group, a strip of weight rows at a time.
#pragma once

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/tiles.hpp"
#include "cpu/gemm/values.hpp"

namespace ragtile::cpu {

template <class Simd>
class Multiplier {
  using Floats = typename Simd::Floats;
  using Sums = typename Tiles<Simd>::Sums;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr bool kTakesPairs = Simd::kInLane == 2;

 public:
  Multiplier(const MGroupedGemm& problem, const Block& block, Scratch& scratch)
      : problem_(problem), block_(block), scratch_(scratch) {}

  // Returns false, with no result, if `Simd` declines the operands.
  [[gnu::flatten]] bool run() {
    for (int row = 0; row < block_.rows; ++row)
      std::fill_n(scratch_.accumulator[row], round_up(block_.columns, kLanes), 0.0F);
    // With few rows a pass takes all of K, and so reads the weights in the order of memory.
    const int k_blocks = ceil_div(problem_.a.columns, kBlockK);
    bool succeeds = true;
    for (first_k_block_ = 0; succeeds && first_k_block_ < k_blocks; first_k_block_ += depth_) {
      depth_ = std::min(k_blocks - first_k_block_, kRowSlots / block_.rows);
      visit_pair(problem_.formats(), [&]<class Rows, class Format>(Rows, Format) {
        using Weights = Strip<Rows, Format, kLanes>;
        if constexpr (kTakesPairs && (HasFactors<Format> || Weights::kIsRounded)) {
          succeeds = false;
        } else {
          succeeds = decode_rows<Rows>() && add_strips<Weights>();
        }
      });
    }
    return succeeds;
  }

 private:
  template <class Rows>
  [[gnu::noinline, gnu::flatten]] bool decode_rows() {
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
        if constexpr (kTakesPairs) {
          if (!Simd::pack(values, scratch_.rows[slot])) return false;
        } else {
          put_in_steps(values, scratch_.rows[slot]);
        }
        scratch_.row_scales[slot] = kIsPlain ? 1 : *problem_.a_scales.at<float>(0, row, k_block);
      }
    }
    return true;
  }

  static void read_whole(const auto* elements, float* values) {
#pragma omp simd
    for (int k = 0; k < kBlockK; ++k) values[k] = elements[k].value();
  }

  static void put_in_steps(const float* values, float* steps) {
    for (int first = 0; first < kBlockK; first += 8) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i)
        steps[first + i] = values[first + element_at(i / kChains, i % kChains)];
    }
  }

  template <class Strip>
  [[gnu::noinline, gnu::flatten]] bool add_strips() {
    for (int column = 0; column < block_.columns; column += kLanes) {
      const Coordinate start{block_.group, block_.column + column, first_k_block_};
      Strip strip(problem_.weights, start);
      Prefetcher<Strip::kBytes, kLanes> prefetcher(problem_.weights.data, start, depth_);
      for (int depth = 0; depth < depth_; ++depth) {
        strip.advance();
        const Tiles<Simd> tiles{scratch_, depth * block_.rows, block_.rows,
                                column,   strip.pieces,        strip.scales};
        if constexpr (kTakesPairs) {
          if (!Simd::takes(strip)) return false;
        }
        if constexpr (requires { typename Simd::Bytes; }) {
          add_with_vectors(strip, tiles, prefetcher);
        } else {
          for (int piece = 0; piece < strip.pieces; ++piece) prefetcher.fetch(piece);
          add_portably(strip, tiles);
        }
      }
    }
    return true;
  }

  // One row meets the weights in registers. More rows share them through the cache.
  template <class Strip>
  void add_with_vectors(const Strip& strip, const Tiles<Simd>& tiles, auto& prefetcher) {
    const typename Simd::template Decoder<Strip> decoder(strip);
    const int64_t pieces = tiles.pieces;
    if (tiles.rows == 1 && !strip.loses_bits()) {
      Sums sums = {};
      const float* row = scratch_.rows[tiles.first_slot];
#pragma GCC unroll 1
      for (int64_t piece = 0; piece < pieces; ++piece, row += tiles.kSteps * kChains) {
        prefetcher.fetch(piece);
        decoder.decode(piece, [&](int step, int vector, Floats weights) {
          sums[vector] =
              Simd::add_products(Simd::repeat(row + step * kChains), weights, sums[vector]);
        });
      }
      return tiles.accumulate(sums, 0);
    }
    // Between tiles, a prefetch overlaps with more arithmetic, if each piece has one.
    const bool is_tall = tiles.rows > (kPieces - 1) * tiles.kMostRows;
    auto* steps = reinterpret_cast<Sums*>(scratch_.weights);
#pragma GCC unroll 1
    for (int64_t piece = 0; piece < pieces; ++piece, steps += tiles.kSteps) {
      if (!is_tall) prefetcher.fetch(piece);
      decoder.decode(piece,
                     [&](int step, int vector, Floats weights) { steps[step][vector] = weights; });
    }
    round_weights(strip);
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
    round_weights(strip);
    for (int row = 0; row < tiles.rows; row += tiles.kMostRows) add_tile(tiles, row);
  }

  template <class Strip>
  void round_weights(const Strip& strip) {
    if constexpr (Strip::kHasNibbles && !kTakesPairs) {
      if (strip.loses_bits())
        round_to_e4m3<typename Strip::Format>(scratch_.weights, strip.pieces * kPiece * kLanes);
    }
  }

  const MGroupedGemm& problem_;
  Block block_;
  Scratch& scratch_;
  int first_k_block_ = 0;  // of this pass
  int depth_ = 0;          // its k blocks
};

}  // namespace ragtile::cpu
