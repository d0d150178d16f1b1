// The epilogue of an expert's first GEMM. A tile's n subtiles are 128 gate columns and their up
// columns, which make one k block of the next GEMM's rows. So it gates and quantizes, and only FP8
// leaves the SM, unless a backward pass needs the preactivations.
//
// The accumulators pass through shared memory so that the work can be a loop. Unrolled over the
// registers, its code is so long that fetching it takes many microseconds in each launch.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/gemm/sm90/block_fp8/epilogue.cuh"
#include "cuda/ptx/math.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry>
class GatedEpilogue {
  using Fragment = ptx::Fragment<Geometry::kSubtileColumns>;
  using Half = formats::BFloat16;  // the unfused kernels round to this, so we must too
  static_assert(Geometry::kSubtileColumns == formats::Fp8_1x128::kBlockColumns);

  static constexpr int kStagedRows = kWarpRows / 2;
  static constexpr int kVectorLength = 32;
  static constexpr int kTeam = Geometry::kSubtileColumns / kVectorLength;
  static constexpr int kRowsAtOnce = kWarpThreads / kTeam;
  static constexpr int kChunkColumns = sizeof(uint4) / sizeof(Half);
  static constexpr int kChunks = Geometry::kSubtileColumns / kChunkColumns;

  using Staged = uint4[kNSubtiles][kStagedRows][kChunks];
  static_assert(sizeof(Staged) <= sizeof(Staging<Geometry>));

 public:
  using Out = formats::E4M3;
  using Parameters = GatedParameters;

  __device__ GatedEpilogue(const Parameters& parameters, Staging<Geometry>& staging)
      : parameters_(parameters), staged_(reinterpret_cast<Staged&>(staging)) {}

  __device__ __forceinline__ void wait_for_staging() const { __syncwarp(); }

  __device__ __forceinline__ void store(Fragment (&accumulator)[kNSubtiles], Destination to) const {
    if (to.rows == 0) return;
    const GemmProblem& problem = parameters_.problem;
    to = Gated::in_output(to);
    apply_channel_scales(accumulator, parameters_.channel_scales, to, problem.out.columns);
    if (problem.bias.present()) {
      add_bias(accumulator[0], problem.bias, to.group, to.column);
      add_bias(accumulator[1], problem.bias, to.group, to.column + problem.out.columns);
    }
    stage(accumulator, 0);
#pragma unroll 1
    for (int row = 0; row < to.rows; row += kRowsAtOnce) {
      if (row == kStagedRows) stage(accumulator, 1);
      if (row % kStagedRows == 0 && parameters_.output.preactivations.present()) save(row, to);
      finish(row + ptx::laneid() / kTeam, to);
    }
  }

 private:
  [[nodiscard]] __device__ uint4& chunk_at(int n_subtile, uint32_t row, uint32_t chunk) const {
    return staged_[n_subtile][row % kStagedRows][chunk ^ row % kStagedRows];
  }

  // The first or the second of each thread's two rows.
  __device__ __forceinline__ void stage(const Fragment (&accumulator)[kNSubtiles], int half) const {
    const int lane = ptx::laneid();
    wait_for_staging();
#pragma unroll
    for (int n_subtile = 0; n_subtile < kNSubtiles; ++n_subtile) {
      const auto pair = [&](int chunk) {
        return ptx::pack_halves<Half>(accumulator[n_subtile].in_row(half, 2 * chunk),
                                      accumulator[n_subtile].in_row(half, 2 * chunk + 1));
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 4) {
        ptx::stmatrix_x4(
            ptx::shared_address(&chunk_at(n_subtile, lane, chunk + lane / kStagedRows)),
            {pair(chunk), pair(chunk + 1), pair(chunk + 2), pair(chunk + 3)});
      }
    }
    __syncwarp();
  }

  // Writes the staged rows, which start at `first_row`. A lane takes one chunk of each.
  __device__ __forceinline__ void save(int first_row, const Destination& to) const {
    static_assert(kNSubtiles * kChunks == kWarpThreads);
    const int n_subtile = ptx::laneid() / kChunks;
    const int chunk = ptx::laneid() % kChunks;
    const View& out = parameters_.output.preactivations;
    const int column = to.column + n_subtile * (out.columns / 2) + chunk * kChunkColumns;
    Half* target = out.with_dense_rows().at<Half>(0, to.row + first_row, column);
#pragma unroll
    for (int row = 0; row < kStagedRows; ++row, target += out.row_stride) {
      if (first_row + row < to.rows)
        *reinterpret_cast<uint4*>(target) = chunk_at(n_subtile, row, chunk);
    }
  }

  __device__ __forceinline__ void read(int n_subtile, int row, int column,
                                       float (&values)[kVectorLength]) const {
    Vector<Half, kVectorLength> vector;
#pragma unroll
    for (int i = 0; i < kVectorLength / kChunkColumns; ++i) {
      reinterpret_cast<uint4*>(vector.words)[i] =
          chunk_at(n_subtile, row, column / kChunkColumns + i);
    }
    vector.unpack(values);
  }

  __device__ __forceinline__ void finish(int row, const Destination& to) const {
    const int column = ptx::laneid() % kTeam * kVectorLength;
    float values[kVectorLength];
    float up[kVectorLength];
    read(0, row, column, values);
    read(1, row, column, up);
    parameters_.output.gating.visit([&](const Gating& known) {
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i)
        values[i] = known.apply<ptx::ApproximateMath>({values[i], up[i]});
    });
    Vector<Half, kVectorLength> gated;
    gated.pack(values);
    const auto [codes, scale] = quantize_in_teams(gated);
    if (row >= to.rows) return;
    codes.store_whole(parameters_.problem.out.with_dense_rows().template at<Out>(
        0, to.row + row, to.column + column));
    if (column == 0) {
      *parameters_.output.scales.template at<float>(0, to.row + row, to.column / kBlockK) = scale;
    }
  }

  const Parameters& parameters_;
  Staged& staged_;
};

}  // namespace ragtile::gpu::sm90
