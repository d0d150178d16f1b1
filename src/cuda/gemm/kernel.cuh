// The persistent grouped GEMM: one block on each multiprocessor, its warps split by role. `Roles`
// says what a stage holds, and how it is loaded and multiplied.
#pragma once

#include "cuda/gemm/operand_loader.cuh"
#include "cuda/gemm/other_rows.cuh"
#include "cuda/gemm/scheduler.cuh"
#include "cuda/runtime/launch.hpp"

namespace ragtile::gpu {

// What is left of a multiprocessor's registers for each consumer thread, in the hardware's steps.
constexpr __device__ int consumer_registers(int producer_registers) {
  return (512 - producer_registers) / plan::kConsumers / 8 * 8;
}

// Needs nothing from the previous kernel, so it overlaps that kernel's end.
template <class Roles>
__device__ __forceinline__ void set_up(const typename Roles::Parameters& parameters,
                                       typename Roles::Shared& storage, int warp) {
  if (warp == kSchedulerWarp && ptx::elect_one()) storage.rings.init(Roles::kScaleArrivals);
  Roles::set_up(storage, warp);
  if (warp == kOperandWarp && !parameters.problem.b.empty() && ptx::elect_one()) {
    ptx::prefetch(parameters.weights);
    for (const CUtensorMap& map : parameters.row_pool) ptx::prefetch(map);
  }
  if (warp == 0 && parameters.has_store_pool && ptx::elect_one()) {
    for (const CUtensorMap& map : parameters.store_pool) ptx::prefetch(map);
  }
  __syncthreads();
  ptx::meet_cluster<Roles::Tiling::kBlocks>();
  Roles::warm_up(parameters, storage, warp);
}

template <class Roles>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ typename Roles::Parameters parameters) {
  using Tiling = typename Roles::Tiling;
  using Product = typename Roles::Product;
  extern __shared__ Box<8> shared[];
  auto& storage = reinterpret_cast<typename Roles::Shared&>(shared[0]);
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  const int block = static_cast<int>(blockIdx.x % Tiling::kBlocks);

  set_up<Roles>(parameters, storage, warp);
  // Multiprocessors that the caller keeps free are not for our next kernel to sit on.
  ptx::wait_for_previous_kernel(parameters.problem.max_sms == 0);

  if (warp < kConsumerWarps) {
    ptx::raise_registers_to<consumer_registers(Roles::kProducerRegisters)>();
    const bool valid = Roles::consume(parameters, storage, warp);
    fill_other_rows<typename Roles::Out, Product>(parameters.problem, valid, warp);
  } else {
    ptx::lower_registers_to<Roles::kProducerRegisters>();
    if (warp == kOperandWarp) {
      run_operand_loader<Roles>(parameters, storage, block);
    } else if (warp >= kFirstScaleWarp) {
      Roles::load_scales(parameters, storage, warp - kFirstScaleWarp);
    } else if (block == 0) {
      run_scheduler<Roles>(parameters, storage.rings);
    }
  }
  // A block must outlive its partner's last arrival at its barriers.
  ptx::meet_cluster<Tiling::kBlocks>();
}

template <class Roles>
void launch_roles(const DeviceScope& scope, const typename Roles::Parameters& parameters, int sms) {
  static_assert(sizeof(typename Roles::Shared) <= 227 * 1024, "the most that a block can have");
  constexpr int kBlocks = Roles::Tiling::kBlocks;
  const LaunchShape shape{dim3(sms - sms % kBlocks), kGemmThreads, sizeof(typename Roles::Shared),
                          kBlocks};
  launch(scope, grouped_gemm_kernel<Roles>, shape, parameters);
}

}  // namespace ragtile::gpu
