// The mixed-input family: BF16 rows by microscaled weights, which are decoded in registers.
//
//   Warps  Role          Does
//   0-7    consumers     decode one n subtile a warpgroup, wgmma with swapped operands, and store
//   8      scheduler     turns work indices into tiles, and prefetches each tile's first scales
//   9      TMA producer  loads or gathers the rows, and loads the weights' codes
//   10-11  scale warps   load one n subtile's scales each, and convert them to BF16
//
//   Barrier        Arrivals                                       Waited for by
//   tile full      the scheduler                                  all other warps
//   tile empty     all other warps                                the scheduler
//   tile wanted    the TMA producer, near the end of a tile       the scheduler
//   operand full   the TMA producer, its bytes, each scale warp   the consumers
//                  and, if it gathers, each lane's cp.async
//   operand empty  each consumer warp                             the TMA producer and scale warps
#pragma once

#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/mixed_input/consumer.cuh"
#include "cuda/gemm/sm90/mixed_input/scale_loader.cuh"

namespace ragtile::gpu::sm90 {

template <class Format, template <class> class ProductOf, class Epilogue>
struct MixedInputRoles {
  using Geometry = MixedInputGeometry<Format>;
  using Product = ProductOf<Geometry>;
  using Out = typename Epilogue::Out;
  using Parameters = typename Epilogue::Parameters;
  using Shared = MixedInputStorage<Format>;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kScaleArrivals = kScaleWarps * kWarpArrivals;

  static __device__ __forceinline__ void prologue(Shared&, int) {}

  static __device__ __forceinline__ void prefetch_early(const Parameters& parameters,
                                                        Shared& storage, int warp) {
    if (warp != kConsumerWarps - 1) return;
    prefetch_first_weights<Product>(parameters, storage.pipelines, storage.scratch);
  }

  static __device__ __forceinline__ void prefetch_for_tile(const Parameters& parameters,
                                                           const Tile& tile) {
#pragma unroll 1
    for (int n_subtile = 0; n_subtile < kNSubtiles; ++n_subtile) {
      MixedInputScaleLoader<Format, Product>(parameters, n_subtile).prefetch_start(tile);
    }
  }

  static __device__ __forceinline__ void load_scales(const Parameters& parameters, Shared& storage,
                                                     int index) {
    MixedInputScaleLoader<Format, Product>(parameters, index).run(storage);
  }

  static __device__ __forceinline__ bool consume(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    return MixedInputConsumer<Format, Epilogue>(parameters, storage, warp).run();
  }
};

template <class Format>
void launch_mixed_input_gemm(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  using Geometry = MixedInputGeometry<Format>;
  const MixedInputParameters parameters{
      describe_loads(scope, problem, Geometry::kSubtileColumns, Geometry::kWeightRowBytes),
      problem.weights};
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    launch_roles<MixedInputRoles<Format, MixedInput, PlainMixedInputEpilogue<Out>>>(
        scope, parameters, sms);
  });
}

template <class Format>
void launch_gated_mixed_input_gemm(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  using Roles = MixedInputRoles<Format, GatedMixedInput, GatedMixedInputEpilogue>;
  const GatedMixedInputParameters parameters{
      {describe_loads<typename Roles::Geometry, typename Roles::Product>(scope, problem),
       problem.gemm.weights},
      problem.output.gating};
  launch_roles<Roles>(scope, parameters, sms);
}

}  // namespace ragtile::gpu::sm90
