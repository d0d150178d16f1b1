// What the warps do when the rows are BF16 and the weights are microscaled.
#pragma once

#include "cuda/gemm/decoding_consumer.cuh"
#include "cuda/gemm/kernel.cuh"
#include "cuda/gemm/microscale_loader.cuh"

namespace ragtile::gpu {

template <class OutType, class Format>
struct DecodingRoles {
  using Tiling = plan::Decoding<Format>;
  using Product = plan::Decoded<Format>;
  using Out = OutType;
  using Parameters = DecodingParameters;
  using Shared = DecodingStorage<Format>;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kScaleArrivals = kScaleWarps;

  static __device__ __forceinline__ void set_up(Shared&, int) {}

  static __device__ __forceinline__ void warm_up(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    if (warp != kConsumerWarps - 1) return;
    prefetch_first_weights<Product>(parameters, storage.rings, storage.scratch);
  }

  static __device__ __forceinline__ void announce(const Parameters& parameters,
                                                  const plan::Tile& tile) {
#pragma unroll 1
    for (int panel = 0; panel < plan::kPanels; ++panel) {
      MicroscaleLoader<Format>(parameters, panel).prefetch_start(tile);
    }
  }

  static __device__ __forceinline__ void load_scales(const Parameters& parameters, Shared& storage,
                                                     int index) {
    MicroscaleLoader<Format>(parameters, index).run(storage);
  }

  static __device__ __forceinline__ bool consume(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    return DecodingConsumer<Out, Format>(parameters, storage, warp).run();
  }
};

template <class Format>
void launch_decoding_gemm(const DeviceScope& scope, const plan::DecodingGemmProblem& problem,
                          int sms) {
  using Tiling = plan::Decoding<Format>;
  const DecodingParameters parameters{
      describe_loads(scope, problem, Tiling::kPanelColumns, Tiling::kWeightRowBytes),
      problem.quantized};
  plan::visit_float(problem.out.dtype, [&]<class Out>(Out) {
    launch_roles<DecodingRoles<Out, Format>>(scope, parameters, sms);
  });
}

}  // namespace ragtile::gpu
