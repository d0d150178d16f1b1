// The portable grouped GEMM. Its blocks are persistent, and take the tiles of
// schedule/tile_order.hpp. Rows are always copied by their numbers, so a gather costs nothing more.
#pragma once

#include "cuda/gemm/fill_rows.cuh"
#include "cuda/gemm/sm80/grouped_epilogue.cuh"
#include "cuda/gemm/sm80/launch.hpp"
#include "cuda/gemm/tile_scheduler.cuh"

namespace ragtile::gpu::sm80 {

template <Family Pair>
struct GroupedStorage {
  Pipeline<Pair> pipeline;
  int32_t row_numbers[Pair::Geometry::kRows];
  // Here they hold no registers during a tile.
  Tile tile;
  uint32_t work_index;
  Activations<typename Pair::Geometry> activations;  // allocated only if they are quantized
};

template <Family Pair, GemmProduct Product>
__device__ __forceinline__ void multiply_tile(const GroupedParameters& parameters,
                                              GroupedStorage<Pair>& storage) {
  const Tile& tile = storage.tile;
  const auto column = static_cast<uint32_t>(tile.column);
  KRange k = Product(parameters.problem).k_range(tile.group);
  if (!Product::kKGrouped) k.columns = parameters.weights.columns;
  const Work work{{storage.row_numbers, tile.rows},
                  Product::b_matrix(tile.group),
                  column,
                  column + tile.n_subtiles * Pair::Geometry::kSubtileColumns,
                  k};
  const GroupedEpilogue<Pair, Product> epilogue(parameters, tile, storage.activations);
  Mainloop<Pair>(parameters, work, storage.pipeline)
      .run([](uint32_t) {},
           [&](uint32_t first, const auto& accumulators) { epilogue.store(first, accumulators); });
  epilogue.finish();
}

template <Family Pair, GemmProduct Product>
__global__ void __launch_bounds__(kThreads<typename Pair::Geometry>, Pair::Geometry::kBlocksPerSm)
    grouped_gemm_kernel(const __grid_constant__ GroupedParameters parameters) {
  using Geometry = typename Pair::Geometry;
  extern __shared__ SharedMatrix<8, 128> shared[];
  auto& storage = reinterpret_cast<GroupedStorage<Pair>&>(shared[0]);
  const GemmProblem& problem = parameters.problem;
  const int warp = static_cast<int>(threadIdx.x / kWarpThreads);
  if (warp == 0) storage.pipeline.tables.init();
  ptx::griddepcontrol_wait(problem.max_sms == 0);

  const auto& rows = Product::output_rows(problem);
  const GroupSummary summary = summarize_groups<Geometry>(problem.groups, rows);
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    if (GroupedEpilogue<Pair, Product>::quantizes(parameters)) return;  // the next GEMM does
    fill_uncomputed_rows<Out, Product, Geometry::kWarps>(problem, summary.valid, warp);
  });

  // A tile that is quantized must not be split, which an order for one block never does.
  TileOrder<Geometry, std::remove_cvref_t<decltype(rows)>> order(
      rows, summary.row_tiles, problem.b.rows,
      GroupedEpilogue<Pair, Product>::quantizes(parameters) ? 1 : gridDim.x);
  for (uint32_t index = blockIdx.x; index < order.work_count(); index = storage.work_index) {
    const Tile tile = order.tile(index, 0, WarpScan{});
    if (threadIdx.x < tile.rows) {
      const int32_t row = tile.row + static_cast<int32_t>(threadIdx.x);
      storage.row_numbers[threadIdx.x] =
          parameters.row_tokens != nullptr ? parameters.row_tokens[row] : row;
    }
    if (threadIdx.x == 0) storage.tile = tile;
    __syncthreads();
    if (warp == 0) {
      const uint32_t next =
          fetch_work_index(parameters.counter, index, order.work_count(), gridDim.x);
      if (ptx::lane() == 0) storage.work_index = next;
    }
    multiply_tile<Pair, Product>(parameters, storage);
    __syncthreads();
  }
}

template <Family Pair, GemmProduct Product>
void launch_grouped(const DeviceScope& scope, GroupedParameters parameters, int sms) {
  using Geometry = typename Pair::Geometry;
  using Epilogue = GroupedEpilogue<Pair, Product>;
  constexpr int kAll = sizeof(GroupedStorage<Pair>);
  constexpr int kPlain = kAll - sizeof(Activations<Geometry>);
  static_assert((Epilogue::kCanQuantize ? kAll : kPlain) <= kPortableSharedBytes);
  const int bytes = Epilogue::quantizes(parameters) ? kAll : kPlain;
  parameters.counter = scope.context().counters.for_launch(scope.stream());
  const int blocks = resident_blocks<Geometry>(scope, bytes, sms, parameters.problem.max_sms);
  launch(scope, grouped_gemm_kernel<Pair, Product>, {dim3(blocks), kThreads<Geometry>, bytes},
         parameters);
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const GroupedGemm& problem, int sms) {
  const MGroupedGemm& gemm = problem.gemm;
  const auto [out_scales, gating, preactivations] = problem.gated.value_or(GatedOutput{});
  const GroupedParameters parameters{{gemm.a, gemm.a_scales, gemm.weights, problem.interleaving},
                                     gemm,
                                     problem.row_tokens,
                                     nullptr,
                                     problem.gated.has_value(),
                                     gating,
                                     out_scales,
                                     preactivations};
  choose_grouped_geometry<Rows, Format>(
      gemm.out.rows, gemm.groups.count, gemm.b.rows, sms, [&]<class Geometry>(Geometry) {
        launch_grouped<FamilyFor<Geometry, Rows, Format>, MGrouped>(scope, parameters, sms);
      });
}

}  // namespace ragtile::gpu::sm80
