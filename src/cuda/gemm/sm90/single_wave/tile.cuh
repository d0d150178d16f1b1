// What a block of the single-wave kernel is given, and what it keeps in shared memory.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"
#include "schedule/sm90_single_wave.hpp"

namespace ragtile::gpu::sm90::single_wave {

struct Parameters {
  Parameters(const MGroupedGemm& gemm, int tile_rows, int tile_columns)
      : problem(gemm),
        channel_scales(gemm.weights.channel_scales()),
        k_blocks(ceil_div(gemm.b.columns, kSharedRowBytes)),
        box_rows(min(tile_rows, round_up(gemm.out.rows, 8))),
        early_k_blocks(min((4 << 20) / kSharedRowBytes / gemm.b.rows, k_blocks)),
        weight_policy(gemm.out.rows <= tile_rows ? policy_for(gemm.b)
                                                 : ptx::EvictionPolicy::kNormal),
        a(describe(gemm.a, box_rows)),
        b(describe(gemm.b, tile_columns)) {}

  GemmProblem problem;
  View channel_scales;  // if present, they stand in place of `b_scales`
  int32_t k_blocks;
  int32_t box_rows;
  int32_t early_k_blocks;  // in all, about what memory gives between two kernels
  ptx::EvictionPolicy weight_policy;
  CUtensorMap a;
  CUtensorMap b;
};

template <class Geometry>
constexpr int kConsumerWarpsOf = Geometry::kConsumers * kWarpgroupWarps;

template <class Geometry>
__device__ __forceinline__ int32_t first_row() {
  return static_cast<int32_t>(blockIdx.x * Geometry::kRows);
}

template <class Geometry>
__device__ __forceinline__ int32_t first_column() {
  return static_cast<int32_t>(blockIdx.y * Geometry::kColumns);
}

constexpr int kRoundKBlocks = 8;  // a sector of row-major scales

// The consumers wait for the first round, which one warp would take longer to ask for.
constexpr int kScaleThreads = 2 * kWarpThreads;

template <class Geometry, int kStageKBlocks>
struct Storage {
  static constexpr int kKBlocks = kStageKBlocks;

  struct Stage {
    Box<Geometry::kColumns> b[kKBlocks];
    Box<Geometry::kRows> a[kKBlocks];
  };

  // A tile's weights may have two scales. The size spreads the k blocks over the banks.
  struct alignas(16) Scales {
    float rows[Geometry::kRows];
    float weights[2];
  };

  static constexpr int kRounds = 3;
  static constexpr int kStages = min<int>(
      (most_shared_bytes(1) - sizeof(Scales[kRounds][kRoundKBlocks]) - 1024) / sizeof(Stage),
      (kRounds - 1) * kRoundKBlocks / kKBlocks);

  // For one thread, before a __syncthreads.
  __device__ __forceinline__ void init() {
    constexpr int kConsumerArrivals = kConsumerWarpsOf<Geometry> * kWarpArrivals;
    operand_barriers.init(2, kConsumerArrivals);
    round_barriers.init(kScaleThreads, kConsumerArrivals);
    ptx::fence_mbarrier_init();
  }

  Stage stages[kStages];
  Scales scales[kRounds][kRoundKBlocks];
  PipelineBarriers<kStages> operand_barriers;
  PipelineBarriers<kRounds> round_barriers;
};

}  // namespace ragtile::gpu::sm90::single_wave
