// The streaming GEMM, for few rows. The operands are swapped: a tile's weight rows are the MMA's M,
// and a chunk of rows is its N. Several blocks share an SM, and none ever waits for another.
//
//   Warps  Role       Does
//   0-3    consumers  multiply, and the epilogue
//   4-7    producers  take the stages in turn: TMA for the weights, then their scales and the rows
//
//   Barrier        Arrivals                                                  Waited for by
//   operand full   the producer, its TMA bytes, each lane's cp.async copies  the consumers
//   operand empty  each consumer warp                                        the stage's producer
#pragma once

#include "cuda/gemm/sm90/streaming/operands.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu::sm90::streaming {

constexpr int kProducerWarps = 4;
constexpr int kBlockWarps = kWarpgroupWarps + kProducerWarps;
constexpr int kBlockThreads = kBlockWarps * kWarpThreads;

template <Operands Family>
struct Parameters {
  CUtensorMap a;  // of a dense product
  CUtensorMap b;
  StreamingGemm problem;
  typename Family::WeightScaleLoader weight_scales;
  int32_t stages_per_tile;
  ptx::EvictionPolicy weight_policy;
  // With a block for each tile of each slot, the slots need no grouping, which saves a microsecond.
  bool has_block_for_each_slot = false;

  [[nodiscard]] __device__ bool slots_stand_alone() const {
    return !kIsOnlyForDense<typename Family::Geometry> && has_block_for_each_slot;
  }
};

// The blocks from `first_blocks` on take a second product, which is a shared expert's.
template <Operands Family>
struct Products {
  Parameters<Family> each[2];
  uint32_t first_blocks;
};

template <Operands Family, int kStages = Family::Geometry::kStages>
struct Storage {
  static_assert(kStages % kProducerWarps == 0,
                "a producer that skipped a phase would misread the next");

  typename Family::Stage stages[kStages];
  typename Family::Scales scales[kStages];
  PipelineBarriers<kStages> barriers;
  ChunkTable<Family::Geometry::kRows, kBlockWarps> chunks;
  typename Family::Tables tables;
};

// If the caller keeps SMs free, our next kernel must not launch early and wait on them.
__device__ __forceinline__ void wait_for_previous_kernel(const StreamingGemm& problem) {
  ptx::griddepcontrol_wait(problem.max_sms == 0);
}

// One warp's work on its block's tiles.
template <Operands Family, bool kIsPair>
class Warp {
  using Geometry = typename Family::Geometry;

 public:
  __device__ Warp(const Parameters<Family>& parameters, Storage<Family>& storage, int warp,
                  TileRange tiles)
      : parameters_(parameters),
        problem_(parameters.problem),
        storage_(storage),
        pipeline_(storage.barriers),
        warp_(warp),
        tiles_(tiles) {}

  __device__ __forceinline__ void produce() {
    int index = warp_ - kWarpgroupWarps;
    pipeline_.advance(index);
    tiles_.for_each_chunk(
        tiles_per_chunk(problem_), [&](uint32_t number, uint32_t column, uint32_t end) {
          const Chunk chunk = find(number, problem_.slots_per_row);
          typename Family::RowLoader rows;
#pragma unroll 1
          for (; column < end; column += kTileColumns, index -= parameters_.stages_per_tile) {
#pragma unroll 1
            for (; index < parameters_.stages_per_tile; index += kProducerWarps) {
              fill_stage({chunk, column, index, !kIsPair && problem_.is_dense()}, rows);
              pipeline_.advance(kProducerWarps);
            }
          }
        });
    ptx::cp_async_wait_all();
  }

  __device__ __forceinline__ void consume() {
    typename Family::Consumer consumer(problem_, storage_.tables);
    tiles_.for_each_chunk(
        tiles_per_chunk(problem_), [&](uint32_t number, uint32_t column, uint32_t end) {
          const Chunk chunk = find(number, 1);
          gpu::streaming::Epilogue<Family> epilogue(problem_, chunk);
#pragma unroll 1
          for (; column < end; column += kTileColumns) {
            epilogue.begin_tile(column);
            Accumulator<Geometry> accumulator = {};
#pragma unroll 1
            for (int index = 0; index < parameters_.stages_per_tile; ++index, pipeline_.advance()) {
              pipeline_.wait_until_full();
              consumer.multiply(accumulator, {chunk, column, index}, stage(), scales());
              __syncwarp();
              if (ptx::lane() < kWarpArrivals) pipeline_.empty().arrive();
            }
            epilogue.store(accumulator);
          }
        });
  }

 private:
  __device__ __forceinline__ Chunk find(uint32_t number, uint32_t slots_per_row) {
    if (parameters_.slots_stand_alone()) return storage_.chunks.find_alone(warp_);
    return storage_.chunks.find(problem_, number, warp_, slots_per_row);
  }

  __device__ typename Family::Stage& stage() { return storage_.stages[pipeline_.stage_index()]; }
  __device__ typename Family::Scales& scales() { return storage_.scales[pipeline_.stage_index()]; }

  __device__ __forceinline__ void fill_stage(const StageCoordinate& at,
                                             typename Family::RowLoader& rows) {
    pipeline_.wait_until_empty();
    // A consumer's arrival can overtake its last reads of the stage, and so could TMA's writes.
    if constexpr (Family::kReadsStageByLoads) ptx::fence_proxy_async();
    if (ptx::elect_one()) issue_tma_loads(at);
    const auto pending = parameters_.weight_scales.start(problem_, at, scales().b);
    if (problem_.only_a_is_pending && pipeline_.count() < kProducerWarps)
      wait_for_previous_kernel(problem_);
    rows.load(problem_, at, stage(), scales());
    parameters_.weight_scales.finish(problem_, at, pending, scales().b);
    pipeline_.full().cp_async_arrive();
    __syncwarp();
    if (ptx::lane() < kWarpArrivals) pipeline_.full().arrive();
  }

  __device__ __forceinline__ void issue_tma_loads(const StageCoordinate& at) {
    auto& [b, a] = stage();
    pipeline_.full().arrive_expect_tx(at.tma_brings_rows ? sizeof b + sizeof a : sizeof b);
    constexpr int kWeightBoxes = sizeof b / sizeof b[0];
    const auto row = static_cast<int32_t>(problem_.interleaving.place_in_run(at.column));
#pragma unroll
    for (int i = 0; i < kWeightBoxes; ++i) {
      const ptx::BoxStart start{(at.index * kWeightBoxes + i) * kSharedRowBytes, row,
                                at.chunk.matrix};
      ptx::tma_load_4d(&b[i], parameters_.b, start, pipeline_.full(), parameters_.weight_policy);
    }
    if (!at.tma_brings_rows) return;
    constexpr int kRowBoxes = sizeof a / sizeof a[0];
#pragma unroll
    for (int i = 0; i < kRowBoxes; ++i) {
      const ptx::BoxStart start{(at.index * kRowBoxes + i) * (Family::kStageK / kRowBoxes),
                                at.chunk.rows.numbers[0]};
      ptx::tma_load(&a[i], parameters_.a, start, pipeline_.full());
    }
  }

  const Parameters<Family>& parameters_;
  const StreamingGemm& problem_;
  Storage<Family>& storage_;
  PipelineState<Geometry::kStages> pipeline_;
  int warp_;
  TileRange tiles_;
};

// A block's work. `own_share(tiles)` gives its range of the product's tiles.
template <bool kIsPair, Operands Family>
__device__ __forceinline__ void run_block(const Parameters<Family>& parameters, auto own_share) {
  extern __shared__ Box<8> shared[];
  auto& storage = reinterpret_cast<Storage<Family>&>(shared[0]);
  const StreamingGemm& problem = parameters.problem;
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  if (warp == kWarpgroupWarps && ptx::elect_one()) {
    ptx::prefetch_tensormap(parameters.b);
    if (!kIsPair && problem.is_dense()) ptx::prefetch_tensormap(parameters.a);
    storage.barriers.init(1 + kWarpThreads + kWarpArrivals, kWarpgroupWarps * kWarpArrivals);
    ptx::fence_mbarrier_init();
  }
  if (warp == 0) storage.tables.init();
  storage.chunks.clear();
  __syncthreads();
  const auto wait_for_ids = [&] {
    if (!problem.only_a_is_pending) wait_for_previous_kernel(problem);
  };
  TileRange tiles{blockIdx.x, blockIdx.x};
  if (parameters.slots_stand_alone()) {
    const uint32_t slots_per_row = warp < kWarpgroupWarps ? 1 : problem.slots_per_row;
    if (storage.chunks.build_alone(problem, blockIdx.x / tiles_per_chunk(problem), warp,
                                   slots_per_row, wait_for_ids))
      ++tiles.end;
  } else {
    wait_for_ids();
    tiles = own_share(storage.chunks.build(problem) * tiles_per_chunk(problem));
  }
  if (tiles.begin == tiles.end) {
    // The next kernel relies on this one not to end before the previous one has.
    if (blockIdx.x == 0) ptx::griddepcontrol_wait();
  } else if (warp < kWarpgroupWarps) {
    Warp<Family, kIsPair>(parameters, storage, warp, tiles).consume();
  } else {
    Warp<Family, kIsPair>(parameters, storage, warp, tiles).produce();
  }
}

template <Operands Family>
__global__ void __launch_bounds__(kBlockThreads, Family::Geometry::kBlocksPerSm)
    streaming_gemm_kernel(const __grid_constant__ Parameters<Family> parameters) {
  run_block<false>(parameters, [&](uint32_t tiles) {
    return TileRange::of_block(tiles, blockIdx.x, gridDim.x);
  });
}

template <Operands Family>
__global__ void __launch_bounds__(kBlockThreads, Family::Geometry::kBlocksPerSm)
    streaming_pair_kernel(const __grid_constant__ Products<Family> products) {
  const uint32_t first = products.first_blocks;
  if (blockIdx.x < first) {
    run_block<true>(products.each[0],
                    [&](uint32_t tiles) { return TileRange::of_block(tiles, blockIdx.x, first); });
  } else {
    run_block<true>(products.each[1], [&](uint32_t tiles) {
      return TileRange::of_block(tiles, blockIdx.x - first, gridDim.x - first);
    });
  }
}

template <Operands Family>
Parameters<Family> parameters_for(const StreamingGemm& problem, bool is_shared = false) {
  const View& weights = problem.weights.data;
  const bool is_read_once = !is_shared || problem.out.rows <= Family::Geometry::kRows;
  return {problem.is_dense() && !is_shared ? describe(problem.a, Family::Geometry::kRows)
                                           : CUtensorMap{},
          describe_interleaved(weights, problem.interleaving, kTileColumns),
          problem,
          typename Family::WeightScaleLoader(problem),
          ceil_div(problem.weights.columns, Family::kStageK),
          is_read_once ? policy_for(weights) : ptx::EvictionPolicy::kNormal};
}

template <Operands Family>
void launch_operands(const DeviceScope& scope, const StreamingGemm& problem, int sms,
                     const StreamingGemm* shared) {
  using Geometry = typename Family::Geometry;
  static_assert(sizeof(Storage<Family>) <= most_shared_bytes(Geometry::kBlocksPerSm));
  Parameters<Family> first = parameters_for<Family>(problem);
  const auto [first_blocks, blocks] =
      count_blocks<Geometry>(problem, shared, first.stages_per_tile, sms);
  first.has_block_for_each_slot =
      !problem.is_dense() && first_blocks == int64_t{problem.out.rows} * tiles_per_chunk(problem);
  const LaunchShape shape{dim3(blocks), kBlockThreads,
                          evenly_spread(sizeof(Storage<Family>), blocks, sms)};
  if constexpr (std::same_as<Geometry, WithShared>) {
    if (shared != nullptr) {
      return launch(
          scope, streaming_pair_kernel<Family>, shape,
          {{first, parameters_for<Family>(*shared, true)}, static_cast<uint32_t>(first_blocks)});
    }
  }
  launch(scope, streaming_gemm_kernel<Family>, shape, first);
}

}  // namespace ragtile::gpu::sm90::streaming
