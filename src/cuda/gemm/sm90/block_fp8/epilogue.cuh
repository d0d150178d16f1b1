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

// Each lane loads a few of the bias's values, and shuffles hand them out.
template <int kColumns>
__device__ __forceinline__ void add_bias(ptx::Fragment<kColumns>& accumulator, const View& bias,
                                         int group, int first_column) {
  constexpr int kLoads = kColumns / kWarpThreads;
  constexpr int kValuesPerLoad = kWarpThreads / 2;
  const int lane = ptx::laneid();
  float loaded[kLoads];
  visit_float(bias.dtype, [&]<class Number>(Number) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int column = min(first_column + load * kWarpThreads + lane, bias.columns - 1);
      loaded[load] = bias.at<Number>(0, group, column)->value();
    }
  });
#pragma unroll
  for (int i = 0; i < accumulator.kSize; i += 4) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int holder = i % kValuesPerLoad * 2 + lane % 4 * 2 + j;
      const float value = __shfl_sync(kAllLanes, loaded[i / kValuesPerLoad], holder);
      accumulator.values[i + j] += value;
      accumulator.values[i + j + 2] += value;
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
        stage(&accumulator.values[(pass * Base::kStagingBoxes + box) * kBoxValues],
              this->staging_.boxes[box].bytes);
      }
      this->send(to);
      to.column += Base::kPassColumns;
    }
  }

 private:
  static __device__ __forceinline__ void stage(const float* values, uint8_t* box) {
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
        *reinterpret_cast<float2*>(box + ptx::offset_of_floats(lane, i)) = {values[i],
                                                                            values[i + 1]};
      }
    }
  }
};

}  // namespace ragtile::gpu::sm90
