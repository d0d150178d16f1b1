// Takes a warp's 16 rows of sums to the output. They pass through shared memory, so that one short
// loop serves every width, type and alignment; the time of this code is that of fetching it.
#pragma once

#include <bit>

#include "cuda/common/vector.cuh"
#include "cuda/gemm/sm90/single_wave/tile.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu::sm90::single_wave {

template <class Geometry>
class Epilogue {
  static constexpr int kLength = 8;  // a lane's columns
  static constexpr int kRowLanes = std::bit_ceil(unsigned{Geometry::kColumns / kLength});
  static constexpr int kRowsAtOnce = kWarpThreads / kRowLanes;

  using Rows = float[kWarpRows][Geometry::kColumns + 8];  // the padding spreads them over the banks

 public:
  // It comes before the main loop, which then hides its prefetches.
  __device__ __forceinline__ Epilogue(const Parameters& parameters, int warp)
      : parameters_(parameters), warp_(warp) {
    Vector<float, kLength>::prefetch(parameters.channel_scales, {0, 0, own_column()});
    visit_float(parameters.problem.bias.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength>::prefetch(parameters.problem.bias, {0, 0, own_column()});
    });
  }

  // For all the consumers. It overwrites the stages.
  template <class Stages>
  __device__ __forceinline__ void store(const ptx::Fragment<Geometry::kColumns>& sums,
                                        Stages& stages) const {
    static_assert(sizeof(Rows[kConsumerWarpsOf<Geometry>]) <= sizeof stages);
    ptx::barrier_sync<1, kConsumerWarpsOf<Geometry> * kWarpThreads>();
    Rows& rows = reinterpret_cast<Rows*>(&stages)[warp_];
#pragma unroll
    for (int i = 0; i < sums.kSize; i += 2) {
      float* const row = rows[ptx::lane() / ptx::kRowLanes + i % 4 * 4];
      *reinterpret_cast<float2*>(&row[sums.column_in_row(i / 4 * 2, ptx::lane())]) = {
          sums.values[i], sums.values[i + 1]};
    }
    __syncwarp();
    if (in_tile() < Geometry::kColumns) write(rows);
  }

 private:
  static __device__ uint32_t in_tile() { return ptx::lane() % kRowLanes * kLength; }
  static __device__ uint32_t own_column() { return first_column<Geometry>() + in_tile(); }

  static __device__ __forceinline__ void load(const View& view, float none,
                                              float (&values)[kLength]) {
#pragma unroll
    for (float& value : values) value = none;
    if (!view.present()) return;
    visit_float(view.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength> vector;
      vector.load(view, {0, 0, own_column()});
      vector.unpack(values);
    });
  }

  __device__ __forceinline__ void write(const Rows& rows) const {
    float scales[kLength];
    float biases[kLength];
    load(parameters_.channel_scales, 1, scales);
    load(parameters_.problem.bias, -0.0F, biases);  // which changes no bits
    const View out = parameters_.problem.out.with_dense_rows();
    visit_float(out.dtype, [&]<class Out>(Out) {
#pragma unroll 1
      for (uint32_t row = ptx::lane() / kRowLanes; row < kWarpRows; row += kRowsAtOnce) {
        Vector<float, kLength> sums;
        sums.load_whole(&rows[row][in_tile()]);
        float values[kLength];
        sums.unpack(values);
#pragma unroll
        for (int i = 0; i < kLength; ++i)
          values[i] = __fadd_rn(__fmul_rn(values[i], scales[i]), biases[i]);
        Vector<Out, kLength> results;
        results.pack(values);
        results.store(out, {0, first_row<Geometry>() + warp_ * kWarpRows + row, own_column()});
      }
    });
  }

  const Parameters& parameters_;
  int warp_;
};

}  // namespace ragtile::gpu::sm90::single_wave
