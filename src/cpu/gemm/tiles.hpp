// Multiplies a block's decoded rows by one k block of a decoded strip.
#pragma once

#include "cpu/gemm/block.hpp"

namespace ragtile::cpu {

template <class Simd>
struct Tiles {
  using Floats = typename Simd::Floats;
  // The chains of one row by the strip. Vector v has those of its rows v, v + kChains and so on.
  using Sums = Floats[kChains];
  // A tile's sums fill three quarters of the registers.
  static constexpr int kMostRows = Simd::kRegisters * 3 / 4 / kChains;
  static constexpr int kSteps = kPieceSteps / Simd::kInLane;  // of a piece

  Scratch& scratch;
  int first_slot;  // in `scratch.rows`
  int rows;
  int column;
  int pieces;
  const float* scales;  // the strip's

  template <int kRows = kMostRows>
  void add(int first_row) const {
    if constexpr (kRows > 1) {
      if (rows - first_row < kRows) return add<kRows - 1>(first_row);
    }
    const float* values = scratch.rows[first_slot + first_row];
    const auto* weights = reinterpret_cast<const Sums*>(scratch.weights);
    Sums sums[kRows] = {};
    for (int row = 0; row < kRows; ++row)
      __builtin_prefetch(&scratch.accumulator[first_row + row][column], 1);
    for (int first = 0; first < pieces * kSteps; first += 4) {
#pragma GCC unroll 4
      for (int step = first; step < first + 4; ++step, values += kChains) {
#pragma GCC unroll 4
        for (int vector = 0; vector < kChains; ++vector) {
#pragma GCC unroll 6
          for (int row = 0; row < kRows; ++row) {
            sums[row][vector] = Simd::add_products(Simd::repeat(values + row * kBlockK),
                                                   weights[step][vector], sums[row][vector]);
          }
        }
      }
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) accumulate(sums[row], first_row + row);
  }

  void accumulate(const Sums& sums, int row) const {
    const Floats partial =
        Simd::add_pairs(Simd::add_pairs(sums[0], sums[1]), Simd::add_pairs(sums[2], sums[3]));
    const Floats scale =
        scratch.row_scales[first_slot + row] * *reinterpret_cast<const Floats*>(scales);
    auto& total = *reinterpret_cast<Floats*>(&scratch.accumulator[row][column]);
    total = Simd::multiply_add(scale, partial, total);
  }
};

template <class Simd>
[[gnu::noinline, gnu::flatten]] void add_tile(const Tiles<Simd>& given, int row) {
  const Tiles<Simd> tiles = given;
  tiles.add(row);
}

}  // namespace ragtile::cpu
