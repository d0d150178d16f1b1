// Takes a warp's 16 rows of one panel from registers to the output. Warps do not wait for each
// other.
#pragma once

#include "cuda/gemm/storage.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/dispatch.hpp"
#include "plan/kernel_choice.hpp"

namespace ragtile::gpu {

using plan::Destination;

template <int kColumns>
__device__ __forceinline__ void add_bias(ptx::Fragment<kColumns>& sums, const plan::View& bias,
                                         int group, int first_column) {
  constexpr int kLoads = kColumns / kWarpThreads;
  constexpr int kValuesPerLoad = kWarpThreads / 2;
  const int lane = ptx::fresh_lane();
  float loaded[kLoads];
  plan::visit_float(bias.dtype, [&]<class Number>(Number) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int column = lesser(first_column + load * kWarpThreads + lane, bias.columns - 1);
      loaded[load] = bias.at<Number>(0, group, column)->value();
    }
  });
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 4) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int holder = i % kValuesPerLoad * 2 + lane % 4 * 2 + j;
      const float value = __shfl_sync(kAllLanes, loaded[i / kValuesPerLoad], holder);
      sums.values[i + j] += value;
      sums.values[i + j + 2] += value;
    }
  }
}

template <class Out, class Tiling, class Product>
class Epilogue {
  static constexpr int kStagingBoxes = Staging<Tiling>::kBoxes;
  static constexpr int kBoxColumns =
      lesser(int{plan::kSharedRowBytes / sizeof(Out)}, Tiling::kPanelColumns);
  static constexpr int kBoxValues = ptx::Fragment<kBoxColumns>::kSize;
  static constexpr int kPassColumns = kStagingBoxes * kBoxColumns;

 public:
  __device__ Epilogue(const GemmParameters& parameters, Staging<Tiling>& staging)
      : parameters_(parameters), staging_(staging) {}

  __device__ __forceinline__ void store(ptx::Fragment<Tiling::kPanelColumns>& sums,
                                        Destination to) const {
    if (to.rows == 0) return;
    const plan::View& bias = parameters_.problem.bias;
    if (!Product::kRaggedDepth && bias.present()) add_bias(sums, bias, to.group, to.column);
#pragma unroll
    for (int pass = 0; pass < Tiling::kPanelColumns / kPassColumns; ++pass) {
      wait_for_staging();
#pragma unroll
      for (int box = 0; box < kStagingBoxes; ++box) {
        stage(&sums.values[(pass * kStagingBoxes + box) * kBoxValues], staging_.boxes[box].bytes);
      }
      ptx::fence_before_store_box();
      __syncwarp();
      if (parameters_.has_store_pool) {
        store_by_pool(to);
      } else {
        store_by_element(to);
      }
      to.column += kPassColumns;
    }
  }

  __device__ __forceinline__ void wait_for_staging() const {
    ptx::wait_until_stores_have_read();
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ bool adds() const {
    return Product::kRaggedDepth && sizeof(Out) == sizeof(float) && parameters_.problem.accumulate;
  }

 private:
  static __device__ __forceinline__ void stage(const float* values, uint8_t* box) {
    const int lane = ptx::fresh_lane();
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kBoxValues; i += 8) {
        const auto pair = [&](int j) {
          return ptx::pack_halves<Out>(values[i + j], values[i + j + 1]);
        };
        ptx::store_matrices(ptx::shared_address(box) + ptx::swizzled(lane % 16, i / 4 + lane / 16),
                            {pair(0), pair(2), pair(4), pair(6)});
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBoxValues; i += 2) {
        const uint32_t chunk = ptx::swizzled(lane / 4 + i % 4 * 4, i / 4 * 2 + lane % 4 / 2);
        *reinterpret_cast<float2*>(box + chunk + lane % 2 * 8) = {values[i], values[i + 1]};
      }
    }
  }

  __device__ __forceinline__ void store_by_pool(const Destination& to) const {
    if (!ptx::elect_one()) return;
    const auto [entry, second_row] = Product::store_plan(to.rows);
    const CUtensorMap& map = parameters_.store_pool[entry];
#pragma unroll
    for (int box = 0; box < kStagingBoxes; ++box) {
      const int column = to.column + box * kBoxColumns;
      const uint8_t* source = staging_.boxes[box].bytes;
      const ptx::BoxStart start{column, to.row, Product::out_matrix(to.group)};
      if (adds()) {
        ptx::add_box(map, start, source);
      } else {
        ptx::store_box(map, start, source);
      }
      if (second_row > 0) {
        ptx::store_box(map, {column, to.row + second_row},
                       source + second_row * plan::kSharedRowBytes);
      }
    }
    ptx::commit_stores();
  }

  __device__ __forceinline__ void store_by_element(const Destination& to) const {
    const plan::View& out = parameters_.problem.out;
    const int columns = lesser(out.columns - to.column, kPassColumns);
#pragma unroll 1
    for (int i = ptx::fresh_lane(); i < to.rows * kPassColumns; i += kWarpThreads) {
      const uint32_t row = static_cast<uint32_t>(i) / kPassColumns;
      const int column = static_cast<uint32_t>(i) % kPassColumns;
      const uint32_t byte = column % kBoxColumns * sizeof(Out);
      const uint8_t* source =
          staging_.boxes[column / kBoxColumns].bytes + ptx::swizzled(row, byte / 16) + byte % 16;
      if (column < columns) {
        const Out& value = *reinterpret_cast<const Out*>(source);
        const auto target = [&] {
          return out.at<Out>(Product::out_matrix(to.group), to.row + row, to.column + column);
        };
        if (adds()) {
          *target() = Out::from(target()->value() + value.value());
        } else {
          *target() = value;
        }
      }
    }
  }

  const GemmParameters& parameters_;
  Staging<Tiling>& staging_;
};

// Writes the rows that no tile does: zeros in spare rows, or NaN everywhere if the groups are bad.
template <class Out, class Product>
__device__ __forceinline__ void fill_other_rows(const plan::GemmProblem& problem, bool valid,
                                                int warp) {
  if (valid && !problem.zero_tail) return;
  const uint32_t word = valid ? 0 : 0x7FFF'7FFF;  // NaN in all three types
  const uint4 chunk = {word, word, word, word};
  const plan::View& out = problem.out;
  const uint32_t rows = Product::kRaggedDepth ? out.matrices * out.rows : out.rows;
  const uint32_t first = valid ? problem.groups.first_spare_candidate() : 0;
  for (uint32_t row = first + blockIdx.x * kConsumerWarps + warp; row < rows;
       row += gridDim.x * kConsumerWarps) {
    if (valid && !problem.groups.is_spare(static_cast<int32_t>(row))) continue;
    const auto fill = [&]<class Piece>(Piece piece) {
      Out* const start = Product::kRaggedDepth ? out.at<Out>(row / out.rows, row % out.rows, 0)
                                               : out.at<Out>(0, row, 0);
      auto* pieces = reinterpret_cast<Piece*>(start);
      const int count = out.columns / static_cast<int>(sizeof(Piece) / sizeof(Out));
      for (int i = ptx::lane(); i < count; i += kWarpThreads) pieces[i] = piece;
    };
    if (plan::has_whole_vectors(out)) {
      fill(chunk);
    } else {
      fill(reinterpret_cast<const Out&>(chunk));
    }
  }
}

}  // namespace ragtile::gpu
