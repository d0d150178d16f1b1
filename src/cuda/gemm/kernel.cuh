// The persistent grouped GEMM: one block on each multiprocessor, its warps split by role.
#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/producer.cuh"
#include "cuda/gemm/scheduler.cuh"
#include "cuda/runtime/launch.hpp"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {

constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;

// Needs nothing from the previous kernel, so it overlaps that kernel's end.
template <int kBlocks>
__device__ __forceinline__ void set_up(const GemmParameters& parameters, Storage& storage,
                                       int warp) {
  if (warp == kSchedulerWarp && ptx::elect_one()) storage.init_barriers<kBlocks>();
  if (warp == kFirstScaleWarp) storage.zero_row[ptx::lane()] = 0;
  if (warp == kOperandWarp && !parameters.problem.b.empty() && ptx::elect_one()) {
    ptx::prefetch(parameters.weights);
    for (const CUtensorMap& map : parameters.row_pool) ptx::prefetch(map);
  }
  if (warp == 0 && parameters.has_store_pool && ptx::elect_one()) {
    for (const CUtensorMap& map : parameters.store_pool) ptx::prefetch(map);
  }
  __syncthreads();
  ptx::meet_cluster<kBlocks>();
  if (warp == kConsumerWarps - 1)
    prefetch_first_weights<kBlocks>(parameters, storage, storage.staging[warp]);
}

template <class Out, int kBlocks>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ GemmParameters parameters) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  const int block = static_cast<int>(blockIdx.x % kBlocks);

  set_up<kBlocks>(parameters, storage, warp);
  ptx::wait_for_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::raise_registers_to<kConsumerRegisters>();
    const bool valid = Consumer<Out, kBlocks>(parameters, storage, warp).run();
    fill_other_rows<Out>(parameters.problem, valid, parameters.has_store_pool, warp);
  } else {
    ptx::lower_registers_to<kProducerRegisters>();
    if (warp == kOperandWarp) {
      run_operand_loader<kBlocks>(parameters, storage, block);
    } else if (warp >= kFirstScaleWarp) {
      run_scale_loader<kBlocks>(parameters.problem, storage, warp - kFirstScaleWarp);
    } else if (block == 0) {
      run_scheduler<kBlocks>(parameters, storage);
    }
  }
  ptx::meet_cluster<kBlocks>();  // a block must outlive its partner's last arrival at its barriers
}

template <int kBlocks>
void launch_gemm(const DeviceScope& scope, const GemmParameters& parameters, int workers) {
  const LaunchShape shape{dim3(workers * kBlocks), kGemmThreads, sizeof(Storage), kBlocks};
  plan::visit_float(parameters.problem.out.dtype, [&]<class Out>(Out) {
    launch(scope, grouped_gemm_kernel<Out, kBlocks>, shape, parameters);
  });
}

}  // namespace ragtile::gpu
