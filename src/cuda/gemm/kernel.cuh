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
template <class Tiling, class Product>
__device__ __forceinline__ void set_up(const GemmParameters& parameters, Storage<Tiling>& storage,
                                       int warp) {
  if (warp == kSchedulerWarp && ptx::elect_one()) storage.init_barriers();
  if (warp == kFirstScaleWarp) storage.zero_row[ptx::lane()] = 0;
  if (warp == kOperandWarp && !parameters.problem.b.empty() && ptx::elect_one()) {
    ptx::prefetch(parameters.weights);
    for (const CUtensorMap& map : parameters.row_pool) ptx::prefetch(map);
  }
  if (warp == 0 && parameters.has_store_pool && ptx::elect_one()) {
    for (const CUtensorMap& map : parameters.store_pool) ptx::prefetch(map);
  }
  __syncthreads();
  ptx::meet_cluster<Tiling::kBlocks>();
  if (!Product::kRaggedDepth && warp == kConsumerWarps - 1) {
    prefetch_first_weights(parameters, storage, storage.staging[warp]);
  }
}

template <class Out, class Tiling, class Product>
__global__ void __launch_bounds__(kGemmThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ GemmParameters parameters) {
  extern __shared__ Box<8> shared[];
  auto& storage = reinterpret_cast<Storage<Tiling>&>(shared[0]);
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  const int block = static_cast<int>(blockIdx.x % Tiling::kBlocks);

  set_up<Tiling, Product>(parameters, storage, warp);
  // Multiprocessors that the caller keeps free are not for our next kernel to sit on.
  ptx::wait_for_previous_kernel(parameters.problem.max_sms == 0);

  if (warp < kConsumerWarps) {
    ptx::raise_registers_to<kConsumerRegisters>();
    const bool valid = Consumer<Out, Tiling, Product>(parameters, storage, warp).run();
    fill_other_rows<Out, Product>(parameters.problem, valid, warp);
  } else {
    ptx::lower_registers_to<kProducerRegisters>();
    if (warp == kOperandWarp) {
      run_operand_loader<Tiling, Product>(parameters, storage, block);
    } else if (warp >= kFirstScaleWarp) {
      run_scale_loader<Tiling, Product>(parameters.problem, storage, warp - kFirstScaleWarp);
    } else if (block == 0) {
      run_scheduler<Tiling, Product>(parameters, storage);
    }
  }
  // A block must outlive its partner's last arrival at its barriers.
  ptx::meet_cluster<Tiling::kBlocks>();
}

template <class Tiling, class Product>
void launch_gemm(const DeviceScope& scope, const plan::GemmProblem& problem, int sms) {
  uint32_t* const counter = scope.context().counters.for_stream(scope.stream());
  const GemmParameters parameters = make_parameters(problem, Tiling::kPanelColumns, counter);
  const LaunchShape shape{dim3(sms - sms % Tiling::kBlocks), kGemmThreads, sizeof(Storage<Tiling>),
                          Tiling::kBlocks};
  plan::visit_float(parameters.problem.out.dtype, [&]<class Out>(Out) {
    launch(scope, grouped_gemm_kernel<Out, Tiling, Product>, shape, parameters);
  });
}

}  // namespace ragtile::gpu
