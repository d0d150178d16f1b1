// The portable kernel for few rows. It divides its work as Hopper's streaming kernel does.
#pragma once

#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/gemm/streaming/epilogue.cuh"

namespace ragtile::gpu::sm80 {

struct StreamingParameters {
  StreamingGemm problem;
  Operands operands;
};

template <Family Pair>
struct StreamingStorage {
  Pipeline<Pair> pipeline;
  streaming::ChunkTable<Pair::Geometry::kRows, kBlockWarps<typename Pair::Geometry>> chunks;
  streaming::TileRange tiles;  // here it holds no registers
};

template <Family Pair>
struct StreamingScaling {
  using Geometry = typename Pair::Geometry;
  static constexpr float kNoBias = 0;
  static constexpr bool kHasGlobalScale = Pair::Decoder::Format::kHasGlobalScale;

  static __device__ float output_scale(const StreamingGemm& problem, int32_t expert, uint32_t row) {
    return problem.weights.context<typename Pair::Decoder::Format>(expert, row).global_scale *
           Pair::Decoder::kShrunkBy;
  }
};

template <Family Pair>
__global__ void __launch_bounds__(kBlockThreads<typename Pair::Geometry>,
                                  kBoundBlocks<typename Pair::Geometry>)
    streaming_gemm_kernel(const __grid_constant__ StreamingParameters parameters) {
  extern __shared__ SharedMatrix<8, 128> shared[];
  auto& storage = reinterpret_cast<StreamingStorage<Pair>&>(shared[0]);
  const StreamingGemm& problem = parameters.problem;
  const int warp = static_cast<int>(threadIdx.x / kWarpThreads);
  if (warp == 0) storage.pipeline.tables.init();
  storage.chunks.clear();
  __syncthreads();
  ptx::griddepcontrol_wait(problem.max_sms == 0);

  const uint32_t across = streaming::tiles_per_chunk(problem);
  const uint32_t chunks = storage.chunks.build(problem);
  streaming::TileRange& tiles = storage.tiles;
  if (threadIdx.x == 0)
    tiles = streaming::TileRange::of_block(chunks * across, blockIdx.x, gridDim.x);
  __syncthreads();
  if (tiles.begin == tiles.end) return;
  const auto for_each_work = [&](uint32_t slots_per_row, auto visit) {
    tiles.for_each_chunk(across, [&](uint32_t number, uint32_t first_column, uint32_t end_column) {
      const streaming::Chunk chunk = storage.chunks.find(problem, number, warp, slots_per_row);
      synchronize_roles<typename Pair::Geometry>();
      visit(chunk, Work{chunk.rows,
                        chunk.matrix,
                        first_column,
                        end_column,
                        {.columns = problem.weights.columns}});
    });
  };
  if (is_consumer<typename Pair::Geometry>()) {
    for_each_work(1, [&](const streaming::Chunk& chunk, const Work& work) {
      streaming::Epilogue<StreamingScaling<Pair>> epilogue(problem, chunk);
      consume(
          parameters.operands, work, storage.pipeline,
          [&](uint32_t column) { epilogue.begin_tile(column); },
          [&](uint32_t, auto& accumulators) { epilogue.store(accumulators[0]); });
    });
  } else {
    for_each_work(problem.slots_per_row, [&](const streaming::Chunk&, const Work& work) {
      Producer<Pair>(parameters.operands, work, storage.pipeline).run();
    });
  }
}

}  // namespace ragtile::gpu::sm80
