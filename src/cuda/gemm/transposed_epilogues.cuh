// The epilogues of grouped kernels whose MMAs take the weights first. A thread holds four
// neighbouring columns of the output, so it stores them with no staging.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "formats/table.hpp"
#include "ops/moe/gating.hpp"
#include "schedule/products.hpp"

namespace ragtile::gpu {

// A thread's two rows in each of two MMAs are four neighbouring weight rows.
constexpr int kProducts = 2;
constexpr int kColumnsEach = 2 * kProducts;

template <int kRows>
using TransposedAccumulator = ptx::Fragment<kRows>[kProducts];

using ColumnFloats = float[kColumnsEach];

// A thread's part of a tile: four columns, and two in every eight rows.
struct ThreadPatch {
  uint32_t group;
  uint32_t column;
  uint32_t first_row;
  int rows;       // how many the tile has from `first_row` on
  uint32_t flip;  // the thread holds column j ^ flip as number j

  static constexpr __device__ int row_of(int index) { return index / 2 * 8 + index % 2; }

  // Turns the order of the output's columns into the thread's own, and back.
  __device__ __forceinline__ void reorder(ColumnFloats& values) const {
#pragma unroll
    for (int bit = 1; bit < kColumnsEach; bit *= 2) {
      const ColumnFloats before = {values[0], values[1], values[2], values[3]};
#pragma unroll
      for (int j = 0; j < kColumnsEach; ++j) values[j] = flip & bit ? before[j ^ bit] : before[j];
    }
  }

  // The scales and the bias are in the thread's order, and the result is in the output's.
  template <class Number, int kRows>
  [[nodiscard]] __device__ __forceinline__ Vector<Number, kColumnsEach> result(
      const TransposedAccumulator<kRows>& accumulator, int index, const ColumnFloats& scales,
      const ColumnFloats& bias) const {
    float values[kColumnsEach];
#pragma unroll
    for (int j = 0; j < kColumnsEach; ++j)
      values[j] = fmaf(accumulator[j / 2].in_row(j % 2, index), scales[j], bias[j]);
    if constexpr (sizeof(Number) == sizeof(float)) reorder(values);
    Vector<Number, kColumnsEach> vector;
    vector.pack(values);
    if constexpr (sizeof(Number) == 2) {
      const auto [low, high] = vector.words;
      vector.words[0] = ptx::prmt(low, high, 0x3210 ^ flip * 0x2222);
      vector.words[1] = ptx::prmt(low, high, 0x7654 ^ flip * 0x2222);
    }
    return vector;
  }
};

// The parameters have a `problem`.
template <class OutType, class ParametersType, GemmProduct Product = MGrouped>
struct PlainTransposedEpilogue {
  using Out = OutType;
  using Parameters = ParametersType;

  template <int kRows>
  static __device__ __forceinline__ void store(const Parameters& parameters,
                                               const ThreadPatch& patch,
                                               const TransposedAccumulator<kRows>& accumulator,
                                               const ColumnFloats& scales) {
    store_to<kRows>(parameters.problem.out.with_dense_rows(), parameters.problem, patch,
                    accumulator, scales);
  }

  template <int kRows>
  static __device__ __forceinline__ void store_to(const View& out, const GemmProblem& problem,
                                                  const ThreadPatch& patch,
                                                  const TransposedAccumulator<kRows>& accumulator,
                                                  const ColumnFloats& scales) {
    ColumnFloats bias = {};
    if (problem.bias.present()) {
      visit_float(problem.bias.dtype, [&]<class Number>(Number) {
        Vector<Number, kColumnsEach> vector;
        vector.load(problem.bias, {0, patch.group, patch.column});
        vector.unpack(bias);
      });
      patch.reorder(bias);
    }
    const uint32_t matrix = Product::out_matrix(patch.group);
    const auto store_rows = [&](auto store_row) {
#pragma unroll
      for (int i = 0; i < kRows / ptx::kRowLanes; ++i) {
        if (kCanAccumulate<Product, Out> && problem.accumulate) {  // then there is no bias
          Vector<Out, kColumnsEach> previous;
          previous.load(out, {matrix, patch.first_row + patch.row_of(i), patch.column});
          previous.unpack(bias);
          patch.reorder(bias);
        }
        const auto vector = patch.result<Out, kRows>(accumulator, i, scales, bias);
        if (patch.row_of(i) < patch.rows) store_row(vector, patch.row_of(i));
      }
    };
    if (Vector<Out, kColumnsEach>::is_whole_in_every_row(out, patch.column)) {
      Out* const first = out.at<Out>(matrix, patch.first_row, patch.column);
      store_rows(
          [&](const auto& vector, int row) { vector.store_whole(first + row * out.row_stride); });
    } else {
      store_rows([&](const auto& vector, int row) {
        vector.store(out, {matrix, patch.first_row + row, patch.column});
      });
    }
  }
};

// A thread's columns are gate, up, gate and up. They are rounded to BF16 first, as they are between
// the unfused kernels. The parameters also have an `interleaving` and a `gating`.
template <class ParametersType>
struct GatedTransposedEpilogue {
  using Out = formats::BFloat16;
  using Parameters = ParametersType;

  template <int kRows>
  using Preactivations = Vector<Out, kColumnsEach>[kRows / ptx::kRowLanes];

  template <int kRows>
  static __device__ __forceinline__ void store(const Parameters& parameters,
                                               const ThreadPatch& patch,
                                               const TransposedAccumulator<kRows>& accumulator,
                                               const ColumnFloats& scales) {
    Preactivations<kRows> inputs;
    preactivate<kRows>(parameters, patch, accumulator, scales, inputs);
    gate(parameters.gating, parameters.problem.out.with_dense_rows(), patch, inputs);
  }

  template <int kRows>
  static __device__ __forceinline__ void preactivate(
      const Parameters& parameters, const ThreadPatch& patch,
      const TransposedAccumulator<kRows>& accumulator, const ColumnFloats& scales,
      Preactivations<kRows>& inputs) {
    const View& view = parameters.problem.bias;
    ColumnFloats bias = {};
    if (view.present()) {
      visit_float(view.dtype, [&]<class Number>(Number) {
#pragma unroll
        for (int j = 0; j < kColumnsEach; ++j) {
          const uint32_t column = min<uint32_t>(patch.column + j, view.columns - 1);
          bias[j] =
              view.at<Number>(0, patch.group, parameters.interleaving.stored_row(column))->value();
        }
      });
      patch.reorder(bias);
    }
#pragma unroll
    for (int i = 0; i < kRows / ptx::kRowLanes; ++i)
      inputs[i] = patch.result<Out, kRows>(accumulator, i, scales, bias);
  }

  // Unrolled over all the rows, the code would take microseconds to fetch. So a loop takes a few at
  // a time, and moves the rest up. The output's rows are padded, so a pair may pass their end.
  template <int kCount>
  static __device__ __forceinline__ void gate(const Gating& gating, const View& out,
                                              const ThreadPatch& patch,
                                              Vector<Out, kColumnsEach> (&inputs)[kCount]) {
    constexpr int kBatch = max(kCount / 4, 2);
    constexpr int kBatchRows = ThreadPatch::row_of(kBatch);
    if (patch.column / 2 >= out.columns) return;
    gating.visit([&](const Gating& known) {
      Out* first = out.at<Out>(0, patch.first_row, patch.column / 2);
#pragma unroll 1
      for (int rows = patch.rows; rows > 0;
           rows -= kBatchRows, first += kBatchRows * out.row_stride) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float values[kColumnsEach];
          inputs[i].unpack(values);
          const auto gated = [&](int j) {
            return known.apply<ptx::ApproximateMath>({values[j], values[j + 1]});
          };
          const uint32_t pair = ptx::pack_halves<Out>(gated(0), gated(2));
          if (patch.row_of(i) < rows)
            *reinterpret_cast<uint32_t*>(first + patch.row_of(i) * out.row_stride) = pair;
        }
#pragma unroll
        for (int i = kBatch; i < kCount; ++i) inputs[i - kBatch] = inputs[i];
      }
    });
  }
};

}  // namespace ragtile::gpu
