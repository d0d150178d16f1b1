// The persistent, warp-specialized grouped GEMM, with one block on each SM. A kernel family
// supplies the `Roles`; see block_fp8/roles.cuh and mixed_input/roles.cuh.
#pragma once

#include "cuda/gemm/fill_rows.cuh"
#include "cuda/gemm/sm90/scheduler.cuh"
#include "cuda/gemm/sm90/tma_load.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu::sm90 {

// What a kernel family must say. Each function is called by a whole warp.
template <class Type>
concept Roles = GemmProduct<typename Type::Product> &&
                std::derived_from<typename Type::Parameters, GemmParameters> &&
                requires(const typename Type::Parameters& parameters,
                         typename Type::Shared& storage, const Tile& tile, int index) {
                  typename Type::Out;  // the output's element
                  // TMA fills `a` and `b` of each stage.
                  storage.stages[index].a;
                  storage.stages[index].b;
                  storage.row_offsets;
                  { storage.pipelines } -> std::same_as<Pipelines<typename Type::Geometry>&>;
                  { Type::kProducerRegisters } -> std::convertible_to<int>;
                  // How often the scale warps arrive at a stage's full barrier.
                  { Type::kScaleArrivals } -> std::convertible_to<int>;
                  // In every warp, before and after the barriers are ready. The previous kernel may
                  // still be running.
                  Type::prologue(storage, index);
                  Type::prefetch_early(parameters, storage, index);
                  // In the scheduler warp, as soon as a tile is known.
                  Type::prefetch_for_tile(parameters, tile);
                  // The main loops of the scale warps and of the consumers, who return whether the
                  // groups were valid.
                  Type::load_scales(parameters, storage, index);
                  { Type::consume(parameters, storage, index) } -> std::same_as<bool>;
                };

// What the producers leave of an SM's registers for each consumer thread, in multiples of 8.
constexpr __device__ int consumer_registers(int producer_registers) {
  return (512 - producer_registers) / kConsumers / 8 * 8;
}

// Needs nothing from the previous kernel, so it overlaps that kernel's end.
template <class Roles>
__device__ __forceinline__ void prologue(const typename Roles::Parameters& parameters,
                                         typename Roles::Shared& storage, int warp) {
  const int gather_arrivals = gathers_a<typename Roles::Product>(parameters) ? kWarpThreads : 0;
  if (warp == kSchedulerWarp && ptx::elect_one()) {
    storage.pipelines.init(gather_arrivals + Roles::kScaleArrivals);
  }
  Roles::prologue(storage, warp);
  if (warp == kTmaWarp && !parameters.problem.b.empty() && ptx::elect_one()) {
    ptx::prefetch_tensormap(parameters.b);
    for (const CUtensorMap& map : parameters.a_pool) ptx::prefetch_tensormap(map);
  }
  if (warp == 0 && parameters.has_tma_store && ptx::elect_one()) {
    for (const CUtensorMap& map : parameters.store_pool) ptx::prefetch_tensormap(map);
  }
  __syncthreads();
  ptx::barrier_cluster<Roles::Geometry::kClusterBlocks>();
  Roles::prefetch_early(parameters, storage, warp);
}

template <sm90::Roles Roles>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ typename Roles::Parameters parameters) {
  using Geometry = typename Roles::Geometry;
  using Product = typename Roles::Product;
  extern __shared__ Box<8> shared[];
  auto& storage = reinterpret_cast<typename Roles::Shared&>(shared[0]);
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  const int block = static_cast<int>(blockIdx.x % Geometry::kClusterBlocks);

  prologue<Roles>(parameters, storage, warp);

  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<consumer_registers(Roles::kProducerRegisters)>();
    wait_for_previous_kernel(parameters);
    const bool valid = Roles::consume(parameters, storage, warp);
    fill_uncomputed_rows<typename Roles::Out, Product, kConsumerWarps>(parameters.problem, valid,
                                                                       warp);
  } else {
    ptx::setmaxnreg_dec<Roles::kProducerRegisters>();
    if (warp != kSchedulerWarp) wait_for_previous_kernel(parameters);
    if (warp == kTmaWarp) {
      run_tma_loader<Roles>(parameters, storage, block);
    } else if (warp >= kFirstScaleWarp) {
      Roles::load_scales(parameters, storage, warp - kFirstScaleWarp);
    } else if (block == 0) {
      run_scheduler<Roles>(parameters, storage.pipelines);
    }
  }
  // A block must outlive its partner's last arrival at its barriers.
  ptx::barrier_cluster<Geometry::kClusterBlocks>();
}

template <sm90::Roles Roles>
void launch_roles(const DeviceScope& scope, const typename Roles::Parameters& parameters, int sms) {
  static_assert(sizeof(typename Roles::Shared) <= 227 * 1024, "the most that a block can have");
  constexpr int kClusterBlocks = Roles::Geometry::kClusterBlocks;
  const LaunchShape shape{dim3(sms - sms % kClusterBlocks), kGemmThreads,
                          sizeof(typename Roles::Shared), kClusterBlocks};
  launch(scope, grouped_gemm_kernel<Roles>, shape, parameters);
}

}  // namespace ragtile::gpu::sm90
