// Ends the first GEMM of an expert. A tile's panels are some gate columns and their up columns, and
// a panel is one block of the next GEMM's rows, so only FP8 leaves the multiprocessor.
//
// The sums pass through shared memory so that the work can be a loop. Unrolled over the registers,
// its code is so long that fetching it takes many microseconds in each launch.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/quantize/block_fp8.cuh"

namespace ragtile::gpu {

template <class Tiling>
class GatedEpilogue {
  using Fragment = ptx::Fragment<Tiling::kPanelColumns>;
  using Half = formats::BFloat16;  // the separate steps pass this, and their bits must be ours
  static_assert(Tiling::kPanelColumns == formats::Fp8Rows::kBlockColumns);

  static constexpr int kStagedRows = plan::kWarpRows / 2;
  static constexpr int kRunLength = 32;
  static constexpr int kTeam = Tiling::kPanelColumns / kRunLength;
  static constexpr int kRowsAtOnce = kWarpThreads / kTeam;
  static constexpr int kChunkColumns = sizeof(uint4) / sizeof(Half);
  static constexpr int kChunks = Tiling::kPanelColumns / kChunkColumns;

  using Staged = uint4[plan::kPanels][kStagedRows][kChunks];
  static_assert(sizeof(Staged) <= sizeof(Staging<Tiling>));

 public:
  using Out = formats::E4M3;
  using Parameters = GatedParameters;

  __device__ GatedEpilogue(const Parameters& parameters, Staging<Tiling>& staging)
      : parameters_(parameters), staged_(reinterpret_cast<Staged&>(staging)) {}

  __device__ __forceinline__ void wait_for_staging() const { __syncwarp(); }

  __device__ __forceinline__ void store(Fragment (&sums)[plan::kPanels], Destination to) const {
    if (to.rows == 0) return;
    const plan::GemmProblem& problem = parameters_.problem;
    to.column /= plan::kPanels;
    if (problem.bias.present()) {
      add_bias(sums[0], problem.bias, to.group, to.column);
      add_bias(sums[1], problem.bias, to.group, to.column + problem.out.columns);
    }
    stage(sums, 0);
#pragma unroll 1
    for (int row = 0; row < to.rows; row += kRowsAtOnce) {
      if (row == kStagedRows) stage(sums, 1);
      finish(row + ptx::fresh_lane() / kTeam, to);
    }
  }

 private:
  [[nodiscard]] __device__ uint4& chunk_at(int panel, uint32_t row, uint32_t chunk) const {
    return staged_[panel][row % kStagedRows][chunk ^ row % kStagedRows];
  }

  // The first or the second of each thread's two rows.
  __device__ __forceinline__ void stage(const Fragment (&sums)[plan::kPanels], int half) const {
    const int lane = ptx::fresh_lane();
    wait_for_staging();
#pragma unroll
    for (int panel = 0; panel < plan::kPanels; ++panel) {
      const auto pair = [&](int chunk) {
        return ptx::pack_halves<Half>(sums[panel].in_row(half, 2 * chunk),
                                      sums[panel].in_row(half, 2 * chunk + 1));
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 4) {
        ptx::store_matrices(ptx::shared_address(&chunk_at(panel, lane, chunk + lane / kStagedRows)),
                            {pair(chunk), pair(chunk + 1), pair(chunk + 2), pair(chunk + 3)});
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void read(int panel, int row, int column,
                                       float (&values)[kRunLength]) const {
    Run<Half, kRunLength> run;
#pragma unroll
    for (int i = 0; i < kRunLength / kChunkColumns; ++i) {
      reinterpret_cast<uint4*>(run.words)[i] = chunk_at(panel, row, column / kChunkColumns + i);
    }
    run.unpack(values);
  }

  __device__ __forceinline__ void finish(int row, const Destination& to) const {
    const int column = ptx::fresh_lane() % kTeam * kRunLength;
    float values[kRunLength];
    float up[kRunLength];
    read(0, row, column, values);
    read(1, row, column, up);
    parameters_.output.gating.visit([&](const plan::Gating& known) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) values[i] = known.apply({values[i], up[i]});
    });
    Run<Half, kRunLength> gated;
    gated.pack(values);
    gated.unpack(values);
    const BlockEncoder encoder(float_of(team_max<kTeam>(gated.largest_magnitude())));
    const auto codes = encoder.encode(values);
    if (row >= to.rows) return;
    codes.store_whole(parameters_.problem.out.with_dense_rows().template at<Out>(
        0, to.row + row, to.column + column));
    if (column == 0) {
      *parameters_.output.scales.template at<formats::Float32>(
          0, to.row + row, to.column / plan::kSliceDepth) = encoder.scale();
    }
  }

  const Parameters& parameters_;
  Staged& staged_;
};

}  // namespace ragtile::gpu
