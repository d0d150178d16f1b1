// Turns a warp's sums into the output's type, and stages them.
#pragma once

#include "cuda/gemm/outbox.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {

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
class Epilogue : public Outbox<Out, Tiling, Product> {
  using Base = Outbox<Out, Tiling, Product>;
  using Fragment = ptx::Fragment<Tiling::kPanelColumns>;
  static constexpr int kBoxValues = ptx::Fragment<Base::kBoxColumns>::kSize;

 public:
  using Parameters = GemmParameters;
  using Base::Base;

  template <int kPanels>
  __device__ __forceinline__ void store(Fragment (&sums)[kPanels], Destination to) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      store_panel(sums[panel], to.moved_right(panel * Tiling::kPanelColumns));
    }
  }

  __device__ __forceinline__ void store_panel(Fragment& sums, Destination to) const {
    if (to.rows == 0) return;
    const plan::View& bias = this->parameters_.problem.bias;
    if (!Product::kRaggedDepth && bias.present()) add_bias(sums, bias, to.group, to.column);
#pragma unroll
    for (int pass = 0; pass < Tiling::kPanelColumns / Base::kPassColumns; ++pass) {
      this->wait_for_staging();
#pragma unroll
      for (int box = 0; box < Base::kStagingBoxes; ++box) {
        stage(&sums.values[(pass * Base::kStagingBoxes + box) * kBoxValues],
              this->staging_.boxes[box].bytes);
      }
      this->send(to);
      to.column += Base::kPassColumns;
    }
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
        *reinterpret_cast<float2*>(box + ptx::place_of_floats(lane, i)) = {values[i],
                                                                           values[i + 1]};
      }
    }
  }
};

}  // namespace ragtile::gpu
