// The portable grouped GEMM. Its blocks are persistent, and take the tiles of
// schedule/tile_order.hpp. Rows are always copied by their numbers, so a gather costs nothing more.
#pragma once

#include "cuda/gemm/fill_rows.cuh"
#include "cuda/gemm/sm80/grouped_epilogue.cuh"
#include "cuda/gemm/tile_scheduler.cuh"

namespace ragtile::gpu::sm80 {

template <Family Pair>
struct GroupedStorage {
  Pipeline<Pair> pipeline;
  int32_t row_numbers[Pair::Geometry::kRows];
  // The producers write one of each pair while the other may still be read.
  Tile tiles[2];
  uint32_t next_work_indices[2];
  Activations<typename Pair::Geometry> activations;  // allocated only if they are quantized
};

template <Family Pair, GemmProduct Product>
__device__ __forceinline__ Work work_of(const GroupedParameters& parameters, const Tile& tile,
                                        GroupedStorage<Pair>& storage) {
  const auto column = static_cast<uint32_t>(tile.column);
  KRange k = Product(parameters.problem).k_range(tile.group);
  if (!Product::kKGrouped) k.columns = parameters.weights.columns;
  return {{storage.row_numbers, tile.rows},
          Product::b_matrix(tile.group),
          column,
          column + tile.n_subtiles * Pair::Geometry::kSubtileColumns,
          k};
}

template <Family Pair, GemmProduct Product>
__device__ __forceinline__ void consume_tiles(const GroupedParameters& parameters,
                                              GroupedStorage<Pair>& storage) {
  synchronize_roles<typename Pair::Geometry>();
  for (int parity = 0; !storage.tiles[parity].is_end(); parity ^= 1) {
    const Tile& tile = storage.tiles[parity];
    const GroupedEpilogue<Pair, Product> epilogue(parameters, tile, storage.activations);
    consume(
        parameters, work_of<Pair, Product>(parameters, tile, storage), storage.pipeline,
        [](uint32_t) {},
        [&](uint32_t column, const auto& accumulators) { epilogue.store(column, accumulators); });
    synchronize_roles<typename Pair::Geometry>();
    epilogue.finish();  // while the next tile's first stages are loaded
  }
}

// The producers find the next tile while the consumers store the last.
template <Family Pair, GemmProduct Product>
__device__ __forceinline__ void produce_tiles(const GroupedParameters& parameters,
                                              GroupedStorage<Pair>& storage) {
  using Geometry = typename Pair::Geometry;
  const GemmProblem& problem = parameters.problem;
  const uint32_t thread = producer_thread<Geometry>();
  const bool quantizes = GroupedEpilogue<Pair, Product>::quantizes(parameters);
  const auto& rows = Product::output_rows(problem);
  const GroupSummary summary = summarize_groups<Geometry>(problem.groups, rows);
  // A tile that is quantized must not be split, which an order for one block never does.
  TileOrder<Geometry, std::remove_cvref_t<decltype(rows)>> order(
      rows, summary.row_tiles, problem.b.rows, quantizes ? 1 : gridDim.x);
  int parity = 0;
  for (uint32_t index = blockIdx.x; index < order.work_count(); parity ^= 1) {
    const Tile tile = order.tile(index, 0, WarpScan{});
    if (thread < tile.rows) {
      const int32_t row = tile.row + static_cast<int32_t>(thread);
      storage.row_numbers[thread] =
          parameters.row_tokens != nullptr ? parameters.row_tokens[row] : row;
    }
    if (thread / kWarpThreads == Geometry::kWarps - 1) {
      index = fetch_work_index(parameters.counter, index, order.work_count(), gridDim.x);
      if (ptx::lane() == 0) {
        storage.tiles[parity] = tile;
        storage.next_work_indices[parity] = index;
      }
    }
    synchronize_roles<Geometry>();
    Producer<Pair>(parameters, work_of<Pair, Product>(parameters, tile, storage), storage.pipeline)
        .run();
    index = storage.next_work_indices[parity];
  }
  if (thread == 0) storage.tiles[parity].group = Tile::kDone;
  synchronize_roles<Geometry>();

  if (quantizes) return;  // the next GEMM reports bad groups
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    fill_uncomputed_rows<Out, Product, Geometry::kWarps>(problem, summary.valid,
                                                         static_cast<int>(thread / kWarpThreads));
  });
}

template <Family Pair, GemmProduct Product>
__global__ void __launch_bounds__(kBlockThreads<typename Pair::Geometry>,
                                  kBoundBlocks<typename Pair::Geometry>)
    grouped_gemm_kernel(const __grid_constant__ GroupedParameters parameters) {
  extern __shared__ SharedMatrix<8, 128> shared[];
  auto& storage = reinterpret_cast<GroupedStorage<Pair>&>(shared[0]);
  if (threadIdx.x < kWarpThreads) storage.pipeline.tables.init();
  ptx::griddepcontrol_wait(parameters.problem.max_sms == 0);
  if (is_consumer<typename Pair::Geometry>()) {
    consume_tiles<Pair, Product>(parameters, storage);
  } else {
    produce_tiles<Pair, Product>(parameters, storage);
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
  const auto kernel = grouped_gemm_kernel<Pair, Product>;
  const int blocks =
      resident_blocks<Geometry>(scope, kernel, bytes, sms, parameters.problem.max_sms);
  launch(scope, kernel, {dim3(blocks), kBlockThreads<Geometry>, bytes}, parameters);
}

}  // namespace ragtile::gpu::sm80
