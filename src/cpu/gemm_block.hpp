// Multiplies one block of one group. Operands are decoded to FP32 a slice at a time, in cache.
// Their products are exact, and each output adds them in K order in a lane of its own, so
// neither the block's shape nor the vector width changes a bit.
#pragma once

#include "cpu/strip.hpp"
#include "plan/dispatch.hpp"
#include "plan/problems.hpp"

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
  float rows[kBlockRows][plan::kSliceDepth];
  float row_scales[kBlockRows];
  alignas(64) float strip[plan::kSliceDepth * kMostStripColumns];
  float sums[kBlockRows][kBlockColumns + 16];  // padded, or its rows would share cache sets
};

template <class Simd>
class BlockMultiplier {
  // A patch of products fills three quarters of the registers.
  static constexpr int kStripVectors = 2;
  static constexpr int kStripColumns = kStripVectors * Simd::kLanes;
  static constexpr int kPatchRows = Simd::kRegisters * 3 / 4 / kStripVectors;
  static constexpr int kDepth = plan::kSliceDepth;
  static_assert(kStripColumns <= kMostStripColumns);

  using Vector = typename Simd::Vector;

 public:
  // `microscaled` is null for block FP8.
  BlockMultiplier(const plan::GemmProblem& problem, const plan::QuantizedView* microscaled,
                  const Block& block, Scratch& scratch)
      : problem_(problem), microscaled_(microscaled), block_(block), scratch_(scratch) {}

  void run() {
    for (int row = 0; row < block_.rows; ++row)
      std::fill_n(scratch_.sums[row], kBlockColumns, 0.0F);
    for (int slice = 0; slice < ceil_div(problem_.a.columns, kDepth); ++slice) {
      decode_rows(slice);
      for (int column = 0; column < block_.columns; column += kStripColumns) {
        const float weight_scale = decode_weights(slice, block_.column + column);
        for (int row = 0; row < block_.rows; row += kPatchRows) {
          add_patch<kPatchRows>(row, column, weight_scale);
        }
      }
    }
    store();
  }

 private:
  void decode_rows(int slice) {
    for (int row = 0; row < block_.rows; ++row) {
      const Place place{0, block_.row + row, slice * kDepth};
      if (microscaled_ != nullptr) {
        read_floats<formats::BFloat16>(problem_.a, place, kDepth, scratch_.rows[row]);
        scratch_.row_scales[row] = 1;
      } else {
        read_floats<formats::E4M3>(problem_.a, place, kDepth, scratch_.rows[row]);
        scratch_.row_scales[row] = *problem_.a_scales.at<float>(0, place.row, slice);
      }
    }
  }

  // Fills the strip, and returns the scale that it still lacks.
  float decode_weights(int slice, int32_t first_row) {
    if (microscaled_ == nullptr) {
      using Format = formats::Fp8Squares;
      decode_strip<Format, kStripColumns>({.data = problem_.b}, block_.group, first_row, slice,
                                          scratch_.strip);
      return *problem_.b_scales.at<float>(block_.group, first_row / Format::kBlockRows, slice);
    }
    float scale = 1;
    plan::visit_microscaled(microscaled_->format, [&]<class Format>(Format) {
      decode_strip<Format, kStripColumns>(*microscaled_, block_.group, first_row, slice,
                                          scratch_.strip);
      scale = microscaled_->context<Format>(block_.group).global_scale;
    });
    return scale;
  }

  template <int kRows>
  void add_patch(int first_row, int column, float weight_scale) {
    if constexpr (kRows > 1) {
      if (block_.rows - first_row < kRows)
        return add_patch<kRows - 1>(first_row, column, weight_scale);
    }
    const auto* const rows = &scratch_.rows[first_row];
    Vector products[kRows][kStripVectors] = {};
#pragma GCC unroll 4
    for (int k = 0; k < kDepth; ++k) {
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
      const float scale = scratch_.row_scales[first_row + row] * weight_scale;
      for (int v = 0; v < kStripVectors; ++v) {
        const Vector product = products[row][v];
        float* const sums = &scratch_.sums[first_row + row][column + v * Simd::kLanes];
#pragma omp simd
        for (int lane = 0; lane < Simd::kLanes; ++lane) {
          sums[lane] = fmaf(scale, product[lane], sums[lane]);
        }
      }
    }
  }

  void store() {
    if (problem_.bias.present()) {
      float bias[kBlockColumns];
      plan::visit_float(problem_.bias.dtype, [&]<class Number>(Number) {
        read_floats<Number>(problem_.bias, {0, block_.group, block_.column}, kBlockColumns, bias);
      });
      for (int row = 0; row < block_.rows; ++row) {
        for (int i = 0; i < kBlockColumns; ++i) scratch_.sums[row][i] += bias[i];
      }
    }
    if (problem_.accumulate) {
      for (int row = 0; row < block_.rows; ++row) {
        visit_row<float>(problem_.out, {0, block_.row + row, block_.column}, block_.columns,
                         [sums = scratch_.sums[row]](int i, float old) { sums[i] += old; });
      }
    }
    plan::visit_float(problem_.out.dtype, [&]<class Out>(Out) {
      for (int row = 0; row < block_.rows; ++row) {
        write_floats<Out>(problem_.out, {0, block_.row + row, block_.column}, block_.columns,
                          scratch_.sums[row]);
      }
    });
  }

  const plan::GemmProblem& problem_;
  const plan::QuantizedView* microscaled_;
  Block block_;
  Scratch& scratch_;
};

}  // namespace ragtile::cpu
