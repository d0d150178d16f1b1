// The epilogue of an expert's first GEMM, where a tile's columns are gate and up in turn. They are
// staged as BF16, as they are between the unfused kernels, and a short loop then gates them.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/gemm/sm90/block_fp8/epilogue.cuh"
#include "cuda/ptx/math.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry>
class InterleavedGatedEpilogue {
  using Fragment = ptx::Fragment<Geometry::kSubtileColumns>;

 public:
  using Out = formats::BFloat16;
  using Parameters = GatedParameters;

  __device__ InterleavedGatedEpilogue(const Parameters& parameters, Staging<Geometry>& staging)
      : parameters_(parameters), staging_(staging) {}

  __device__ __forceinline__ void wait_for_staging() const { __syncwarp(); }

  template <int kOwnSubtiles>
  __device__ __forceinline__ void store(Fragment (&accumulator)[kOwnSubtiles],
                                        Destination to) const {
    if (to.rows == 0) return;
    const View& bias = parameters_.problem.bias;
#pragma unroll
    for (Fragment& sums : accumulator) {
      if (bias.present()) add_bias(sums, bias, to.group, to.column, parameters_.interleaving);
      wait_for_staging();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        stage_box<Out, Fragment::kSize / kBoxes>(&sums.values[box * Fragment::kSize / kBoxes],
                                                 staging_.boxes[box].bytes);
      __syncwarp();
      gate(to);
      to.column += Geometry::kSubtileColumns;
    }
  }

 private:
  static constexpr int kBoxes = Staging<Geometry>::kBoxes;
  static constexpr int kLength = sizeof(uint4) / sizeof(Out);  // of a lane's results
  static constexpr int kRowLanes = Geometry::kSubtileColumns / 2 / kLength;
  static constexpr int kBoxLanes = kRowLanes / kBoxes;

  // The output's rows are padded, so a vector may pass their end.
  __device__ __forceinline__ void gate(const Destination& to) const {
    const View out = parameters_.problem.out.with_dense_rows();
    const int lane = ptx::laneid();
    const int column = to.column / 2 + lane % kRowLanes * kLength;
    if (column >= out.columns) return;
    const uint8_t* const box = staging_.boxes[lane % kRowLanes / kBoxLanes].bytes;
    parameters_.output.gating.visit([&](const Gating& known) {
#pragma unroll 1
      for (int row = lane / kRowLanes; row < to.rows; row += kWarpThreads / kRowLanes) {
        float gated[kLength];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Vector<Out, kLength> pairs;
          pairs.load_whole(box + ptx::swizzled(row, lane % kBoxLanes * 2 + half));
          float values[kLength];
          pairs.unpack(values);
#pragma unroll
          for (int i = 0; i < kLength; i += 2) {
            gated[(half * kLength + i) / 2] =
                known.apply<ptx::ApproximateMath>({values[i], values[i + 1]});
          }
        }
        Vector<Out, kLength> result;
        result.pack(gated);
        result.store_whole(out.at<Out>(0, to.row + row, column));
      }
    });
  }

  const Parameters& parameters_;
  Staging<Geometry>& staging_;
};

}  // namespace ragtile::gpu::sm90
