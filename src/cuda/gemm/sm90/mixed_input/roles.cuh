// The mixed-input kernel: weights that have scales for each row pass through registers, where
// they are decoded. The rows are BF16 or FP8.
//
//   Warps  Role          Does
//   0-7    consumers     decode one n subtile a warpgroup, wgmma with swapped operands, and store
//   8      scheduler     turns work indices into tiles, and prefetches each tile's first scales
//   9      TMA producer  loads or gathers the rows, and loads the weights' codes
//   10-11  scale warps   load and convert the scales of one m subtile and one n subtile each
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
#include "cuda/gemm/sm90/mixed_input/bf16_rows.cuh"
#include "cuda/gemm/sm90/mixed_input/consumer.cuh"
#include "cuda/gemm/sm90/mixed_input/scale_loader.cuh"
#include "cuda/gemm/sm90/mixed_input/token_rows.cuh"

namespace ragtile::gpu::sm90 {

template <class Rows, class Format, template <class> class ProductOf, class Epilogue>
struct MixedInputRoles {
  using Operands =
      std::conditional_t<std::same_as<Rows, formats::BFloat16>, Bf16RowOperands<Format>,
                         std::conditional_t<formats::IsPerToken<Rows>, TokenRowOperands<Format>,
                                            Fp8RowOperands<Format>>>;
  using Geometry = typename Operands::Geometry;
  using Product = ProductOf<Geometry>;
  using Out = typename Epilogue::Out;
  using Parameters = typename Epilogue::Parameters;
  using Shared = MixedInputStorage<Operands>;

  // Without partial products, the consumers can spare some.
  static constexpr int kProducerRegisters = formats::IsPerToken<Rows> ? 56 : 40;
  static constexpr int kScaleArrivals = kScaleWarps * kWarpArrivals;

  static __device__ __forceinline__ void prologue(Shared& storage, int warp) {
    if (warp == kFirstScaleWarp) storage.tables.init();
  }

  static __device__ __forceinline__ void prefetch_early(const Parameters& parameters,
                                                        Shared& storage, int warp) {
    if (warp != kConsumerWarps - 1) return;
    prefetch_first_weights<Product>(parameters, storage.pipelines, storage.scratch);
  }

  static __device__ __forceinline__ void prefetch_for_tile(const Parameters& parameters,
                                                           const Tile& tile) {
#pragma unroll 1
    for (int n_subtile = 0; n_subtile < kNSubtiles; ++n_subtile) {
      WeightScaleLoader<Operands, Product>(parameters, n_subtile).prefetch_start(tile);
    }
  }

  static __device__ __forceinline__ void load_scales(const Parameters& parameters, Shared& storage,
                                                     int index) {
    run_mixed_input_scale_loader<Operands, Product>(parameters, storage, index);
  }

  static __device__ __forceinline__ bool consume(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    return MixedInputConsumer<Operands, Product, Epilogue>(parameters, storage, warp).run();
  }
};

}  // namespace ragtile::gpu::sm90
