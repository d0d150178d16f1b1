// Multiplies one block of one group. Operands are decoded to FP32 a k block at a time, in cache.
// Their products are exact, and each output adds them in K order in a lane of its own, so
// neither the block's shape nor the vector width changes a bit.
#pragma once

#include "cpu/strip.hpp"
#include "ops/gemm.hpp"

namespace ragtile::cpu {

constexpr int kBlockRows = 240;
constexpr int kBlockColumns = 256;
constexpr int kMostStripColumns = 32;

struct Block {
  int32_t group;
  int32_t row;
  int32_t rows;
  int32_t column = 0;
  int32_t columns = 0;
};

// One thread's working memory.
struct alignas(64) Scratch {
  float rows[kBlockRows][kBlockK];
  float row_scales[kBlockRows];
  alignas(64) float strip[kBlockK * kMostStripColumns];
  float accumulator[kBlockRows][kBlockColumns + 16];  // padded, or its rows would share cache sets
};

template <class Simd>
class BlockMultiplier {
  // A patch of products fills three quarters of the registers.
  static constexpr int kStripVectors = 2;
  static constexpr int kStripColumns = kStripVectors * Simd::kLanes;
  static constexpr int kPatchRows = Simd::kRegisters * 3 / 4 / kStripVectors;

  static_assert(kStripColumns <= kMostStripColumns);

  using Vector = typename Simd::Vector;

 public:
  BlockMultiplier(const MGroupedGemm& problem, const Block& block, Scratch& scratch)
      : problem_(problem), block_(block), scratch_(scratch) {}

  void run() {
    for (int row = 0; row < block_.rows; ++row)
      std::fill_n(scratch_.accumulator[row], kBlockColumns, 0.0F);
    for (int k_block = 0; k_block < ceil_div(problem_.a.columns, kBlockK); ++k_block) {
      visit_pair(problem_.formats(), [&](auto rows, auto) { decode_rows(rows, k_block); });
      for (int column = 0; column < block_.columns; column += kStripColumns) {
        Strip<kStripColumns> strip(problem_.weights, block_.group, block_.column + column, k_block,
                                   scratch_.strip);
        visit_pair(problem_.formats(),
                   [&](auto rows, auto weights) { strip.decode(rows, weights); });
        for (int row = 0; row < block_.rows; row += kPatchRows) {
          add_patch<kPatchRows>(row, column, strip.scales);
        }
      }
    }
    store();
  }

 private:
  void decode_rows(formats::BFloat16, int k_block) {
    for (int row = 0; row < block_.rows; ++row) {
      read_floats<formats::BFloat16>(problem_.a, {0, block_.row + row, k_block * kBlockK}, kBlockK,
                                     scratch_.rows[row]);
      scratch_.row_scales[row] = 1;
    }
  }

  void decode_rows(formats::Fp8_1x128, int k_block) {
    for (int row = 0; row < block_.rows; ++row) {
      read_floats<formats::E4M3>(problem_.a, {0, block_.row + row, k_block * kBlockK}, kBlockK,
                                 scratch_.rows[row]);
      scratch_.row_scales[row] = *problem_.a_scales.at<float>(0, block_.row + row, k_block);
    }
  }

  template <int kRows>
  void add_patch(int first_row, int column, const float* weight_scales) {
    if constexpr (kRows > 1) {
      if (block_.rows - first_row < kRows)
        return add_patch<kRows - 1>(first_row, column, weight_scales);
    }
    const auto* const rows = &scratch_.rows[first_row];
    Vector products[kRows][kStripVectors] = {};
#pragma GCC unroll 4
    for (int k = 0; k < kBlockK; ++k) {
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        for (int v = 0; v < kStripVectors; ++v) {
          const float* const weights = &scratch_.strip[k * kStripColumns + v * Simd::kLanes];
          products[row][v] += rows[row][k] * *reinterpret_cast<const Vector*>(weights);
        }
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const float row_scale = scratch_.row_scales[first_row + row];
      for (int v = 0; v < kStripVectors; ++v) {
        const Vector product = products[row][v];
        float* const accumulator =
            &scratch_.accumulator[first_row + row][column + v * Simd::kLanes];
#pragma omp simd
        for (int lane = 0; lane < Simd::kLanes; ++lane) {
          const float scale = row_scale * weight_scales[v * Simd::kLanes + lane];
          accumulator[lane] = fmaf(scale, product[lane], accumulator[lane]);
        }
      }
    }
  }

  void store() {
    if (problem_.bias.present()) {
      float bias[kBlockColumns];
      visit_float(problem_.bias.dtype, [&]<class Number>(Number) {
        read_floats<Number>(problem_.bias, {0, block_.group, block_.column}, kBlockColumns, bias);
      });
      for (int row = 0; row < block_.rows; ++row) {
        for (int i = 0; i < kBlockColumns; ++i) scratch_.accumulator[row][i] += bias[i];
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
        write_floats<Out>(problem_.out, {0, block_.row + row, block_.column}, block_.columns,
                          scratch_.accumulator[row]);
      }
    });
  }

  const MGroupedGemm& problem_;
  Block block_;
  Scratch& scratch_;
};

}  // namespace ragtile::cpu
