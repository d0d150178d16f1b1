// An epilogue takes a warp's accumulators to the output. The plain one adds the bias and converts.
#pragma once

#include "cuda/gemm/sm90/tma_store.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu::sm90 {

// Each function is called by a whole warp. If the product splits tiles, `store` must also take one
// n subtile, and `adds()` says whether the output's old values are kept.
template <class Type, class Geometry>
concept Epilogue =
    std::derived_from<typename Type::Parameters, GemmParameters> &&
    requires(const Type epilogue, const typename Type::Parameters& parameters,
             Staging<Geometry>& staging,
             ptx::Fragment<Geometry::kSubtileColumns> (&accumulator)[kNSubtiles], Destination to) {
      typename Type::Out;  // the output's element
      Type(parameters, staging);
      epilogue.store(accumulator, to);
      // Returns once no store still reads the staging buffer.
      epilogue.wait_for_staging();
    };

// A value for each column of an n subtile. Each lane loads a few, and shuffles hand them out.
template <int kColumns>
class ColumnValues {
 public:
  template <class Number>
  __device__ __forceinline__ void load(const View& view, int group, int first_column,
                                       Interleaving order = {}) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = min(first_column + i * kWarpThreads + lane_, view.columns - 1);
      loaded_[i] = view.at<Number>(0, group, order.stored_row(column))->value();
    }
  }

  // Calls `apply(sum, value)` for each of the thread's sums.
  __device__ __forceinline__ void apply_to(ptx::Fragment<kColumns>& accumulator, auto apply) const {
    constexpr int kSumsPerLoad = kWarpThreads / 2;
#pragma unroll
    for (int i = 0; i < accumulator.kSize; i += 4) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int holder = i % kSumsPerLoad * 2 + lane_ % 4 * 2 + j;
        const float value = __shfl_sync(kAllLanes, loaded_[i / kSumsPerLoad], holder);
        apply(accumulator.values[i + j], value);
        apply(accumulator.values[i + j + 2], value);
      }
    }
  }

 private:
  static constexpr int kLoads = kColumns / kWarpThreads;

  int lane_ = ptx::laneid();
  float loaded_[kLoads];
};

template <int kColumns>
__device__ __forceinline__ void add_bias(ptx::Fragment<kColumns>& accumulator, const View& bias,
                                         int group, int first_column, Interleaving order = {}) {
  ColumnValues<kColumns> values;
  visit_float(bias.dtype, [&]<class Number>(Number) {
    values.template load<Number>(bias, group, first_column, order);
  });
  values.apply_to(accumulator, [](float& sum, float value) { sum += value; });
}

// Neighbouring n subtiles start `spacing` weight rows apart. Their loads overlap.
template <int kColumns, int kSubtiles>
__device__ __forceinline__ void apply_channel_scales(
    ptx::Fragment<kColumns> (&accumulator)[kSubtiles], const View& scales, const Destination& to,
    int spacing) {
  if (!scales.present()) return;
  ColumnValues<kColumns> values[kSubtiles];
#pragma unroll
  for (int i = 0; i < kSubtiles; ++i)
    values[i].template load<formats::Float32>(scales, to.group, to.column + i * spacing);
#pragma unroll
  for (int i = 0; i < kSubtiles; ++i)
    values[i].apply_to(accumulator[i],
                       [](float& sum, float scale) { sum = __fmul_rn(sum, scale); });
}

// Writes a thread's part of one box.
template <class Out, int kBoxValues>
__device__ __forceinline__ void stage_box(const float* values, uint8_t* box) {
  const int lane = ptx::laneid();
  if constexpr (sizeof(Out) == 2) {
#pragma unroll
    for (int i = 0; i < kBoxValues; i += 8) {
      const auto pair = [&](int j) {
        return ptx::pack_halves<Out>(values[i + j], values[i + j + 1]);
      };
      ptx::stmatrix_x4(ptx::shared_address(box) + ptx::swizzled(lane % 16, i / 4 + lane / 16),
                       {pair(0), pair(2), pair(4), pair(6)});
    }
  } else {
#pragma unroll
    for (int i = 0; i < kBoxValues; i += 2) {
      *reinterpret_cast<float2*>(box + ptx::offset_of_floats(lane, i)) = {values[i], values[i + 1]};
    }
  }
}

template <class Out, class Geometry, class Product>
class PlainEpilogue : public TileStore<Out, Geometry, Product> {
  using Base = TileStore<Out, Geometry, Product>;
  using Fragment = ptx::Fragment<Geometry::kSubtileColumns>;
  static constexpr int kBoxValues = ptx::Fragment<Base::kBoxColumns>::kSize;

 public:
  using Parameters = GemmParameters;
  using Base::Base;

  template <int kOwnSubtiles>
  __device__ __forceinline__ void store(Fragment (&accumulator)[kOwnSubtiles],
                                        Destination to) const {
    if (!Product::kKGrouped && to.rows > 0) {
      apply_channel_scales(accumulator, this->parameters_.channel_scales, to,
                           Geometry::kSubtileColumns);
    }
#pragma unroll
    for (int n_subtile = 0; n_subtile < kOwnSubtiles; ++n_subtile) {
      store_n_subtile(accumulator[n_subtile],
                      to.moved_right(n_subtile * Geometry::kSubtileColumns));
    }
  }

  __device__ __forceinline__ void store_n_subtile(Fragment& accumulator, Destination to) const {
    if (to.rows == 0) return;
    const View& bias = this->parameters_.problem.bias;
    if (!Product::kKGrouped && bias.present()) add_bias(accumulator, bias, to.group, to.column);
#pragma unroll
    for (int pass = 0; pass < Geometry::kSubtileColumns / Base::kPassColumns; ++pass) {
      this->wait_for_staging();
#pragma unroll
      for (int box = 0; box < Base::kStagingBoxes; ++box) {
        stage_box<Out, kBoxValues>(
            &accumulator.values[(pass * Base::kStagingBoxes + box) * kBoxValues],
            this->staging_.boxes[box].bytes);
      }
      this->send(to);
      to.column += Base::kPassColumns;
    }
  }
};

}  // namespace ragtile::gpu::sm90
