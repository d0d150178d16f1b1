// The single-wave kernel, for dense products in block FP8 or BF16 that would leave the grouped
// kernel's SMs idle. A block has one tile, whose size the host chooses so that all run at once.
//
//   Warps         Role         Does
//   0-3 or 0-7    consumers    wgmma, with 64 rows in each warpgroup, and the epilogue
//   the next two  TMA warps    load the weights and the rows, one or two k blocks to a stage
//   the last two  scale warps  in FP8, copy the scales, several k blocks to a round
//
//   Barrier        Arrivals                      Waited for by
//   operand full   each TMA warp, and its bytes  the consumers
//   operand empty  each consumer warp            the TMA warps
//   round full     each lane's cp.async copies   the consumers
//   round empty    each consumer warp            the scale warps
#include "cuda/gemm/dispatch.hpp"
#include "cuda/gemm/sm90/single_wave/epilogue.cuh"
#include "cuda/gemm/sm90/single_wave/families.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu::sm90 {
namespace single_wave {
namespace {

template <class Geometry>
constexpr int kThreads = (kConsumerWarpsOf<Geometry> + 2) * kWarpThreads + kScaleThreads;

// Asks the L2 for the start of the tile's weights, while the previous kernel still runs. Blocks
// that have the same weights share the work, and a row's lines go in pairs.
template <class Geometry>
__device__ __forceinline__ void prefetch_weights(const Parameters& parameters) {
  const View& weights = parameters.problem.b;
  const uint32_t lines = Geometry::kColumns * parameters.early_k_blocks;
#pragma unroll 1
  for (uint32_t line = blockIdx.x * kThreads<Geometry> + threadIdx.x; line < lines;
       line += gridDim.x * kThreads<Geometry>) {
    const uint32_t row = first_column<Geometry>() + line / 2 % Geometry::kColumns;
    const uint32_t byte = (line / 2 / Geometry::kColumns * 2 + line % 2) * kSharedRowBytes;
    if (row < weights.rows && byte < weights.columns)
      ptx::prefetch_to_l2(weights.with_dense_rows().at<char>(0, row, byte));
  }
}

// Calls `load(stage, place, k_block, full)` for each box of one operand. TMA gives zeros for a k
// block past the last.
template <class Shared>
__device__ __forceinline__ void load_boxes(Shared& storage, int k_blocks, int box_rows, auto load) {
  if (!ptx::elect_one()) return;
  PipelineState pipeline(storage.operand_barriers);
#pragma unroll 1
  for (int first = 0; first < k_blocks; first += Shared::kKBlocks, pipeline.advance()) {
    pipeline.wait_until_empty();
    pipeline.full().arrive_expect_tx(Shared::kKBlocks * box_rows * kSharedRowBytes);
#pragma unroll
    for (int i = 0; i < Shared::kKBlocks; ++i)
      load(storage.stages[pipeline.stage_index()], i, first + i, pipeline.full());
  }
}

template <template <class> class FamilyOf, class Geometry>
__global__ void __launch_bounds__(kThreads<Geometry>, 1)
    single_wave_kernel(const __grid_constant__ Parameters parameters) {
  using Family = FamilyOf<Geometry>;
  constexpr int kWeightWarp = kConsumerWarpsOf<Geometry>;
  constexpr int kRowWarp = kWeightWarp + 1;
  extern __shared__ Box<8> shared[];
  auto& storage = reinterpret_cast<typename Family::Shared&>(shared[0]);
  const int warp = ptx::warp();
  if (warp == kWeightWarp && ptx::elect_one()) {
    ptx::prefetch_tensormap(parameters.b);
    ptx::prefetch_tensormap(parameters.a);
  }
  if (warp == kRowWarp && ptx::elect_one()) storage.init();
  prefetch_weights<Geometry>(parameters);
  __syncthreads();
  // If the caller keeps SMs free, our next kernel must not launch early and wait on them.
  ptx::griddepcontrol_wait(parameters.problem.max_sms == 0);

  const int k_blocks = round_up(parameters.k_blocks, Family::kRunKBlocks);
  if (warp == kWeightWarp) {
    load_boxes(storage, k_blocks, Geometry::kColumns,
               [&](auto& stage, int place, int k_block, ptx::Mbarrier& full) {
                 ptx::tma_load(&stage.b[place], parameters.b,
                               {k_block * kSharedRowBytes, first_column<Geometry>()}, full,
                               parameters.weight_policy);
               });
  } else if (warp == kRowWarp) {
    load_boxes(storage, k_blocks, parameters.box_rows,
               [&](auto& stage, int place, int k_block, ptx::Mbarrier& full) {
                 ptx::tma_load(&stage.a[place], parameters.a,
                               {k_block * Family::kBlockK, first_row<Geometry>()}, full);
               });
  } else if (warp > kRowWarp) {
    Family::load_scales(parameters, storage);
  } else {
    const Epilogue<Geometry> epilogue(parameters, warp);
    ptx::Fragment<Geometry::kColumns> sums = {};
    Family::multiply(parameters, storage, warp, sums);
    epilogue.store(sums, storage.stages);
  }
}

template <template <class> class FamilyOf>
bool try_family(const DeviceScope& scope, const MGroupedGemm& gemm, int sms) {
  const View& out = gemm.out;
  return choose_geometry(out.rows, out.columns, sms, [&]<class Geometry>(Geometry) {
    constexpr int kSharedBytes = sizeof(typename FamilyOf<Geometry>::Shared);
    static_assert(kSharedBytes <= most_shared_bytes(1));
    const dim3 grid(ceil_div(out.rows, Geometry::kRows), ceil_div(out.columns, Geometry::kColumns));
    launch(scope, single_wave_kernel<FamilyOf, Geometry>, {grid, kThreads<Geometry>, kSharedBytes},
           Parameters(gemm, Geometry::kRows, Geometry::kColumns));
  });
}

}  // namespace
}  // namespace single_wave

bool try_single_wave_kernel(const DeviceScope& scope, const MGroupedGemm& gemm, int sms) {
  using namespace single_wave;
  if (!is_undecoded(gemm.weights)) return false;
  return is_block_fp8(gemm.weights) ? try_family<BlockFp8>(scope, gemm, sms)
                                    : try_family<Plain>(scope, gemm, sms);
}

}  // namespace ragtile::gpu::sm90
