// The block FP8 family: both operands are E4M3, with FP32 scales for each k block.
//
//   Warps  Role          Does
//   0-7    consumers     wgmma with A in registers, promotion to FP32, and the epilogue
//   8      scheduler     turns work indices into tiles, in the first block of a cluster
//   9      TMA producer  loads or gathers A, and loads B or multicasts it to the cluster
//   10-11  scale warps   load the scales of one m subtile and one n subtile each
//
//   Barrier        Arrivals                                     Waited for by
//   tile full      the scheduler                                all other warps
//   tile empty     all other warps of the cluster               the scheduler
//   tile wanted    the TMA producer, near the end of a tile     the scheduler
//   operand full   the TMA producer, its bytes, 8 scale lanes   the consumers
//                  and, if it gathers, each lane's cp.async
//   operand empty  each consumer warp of the cluster            the TMA producer and scale warps
#pragma once

#include "cuda/gemm/sm90/block_fp8/consumer.cuh"
#include "cuda/gemm/sm90/block_fp8/scale_loader.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

namespace ragtile::gpu::sm90 {

template <class GeometryType, class ProductType, class Epilogue>
struct Fp8Roles {
  using Geometry = GeometryType;
  using Product = ProductType;
  using Out = typename Epilogue::Out;
  using Parameters = typename Epilogue::Parameters;
  using Shared = Storage<Geometry>;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kScaleArrivals = kTileRows / kWarpRows;

  static __device__ __forceinline__ void prologue(Shared& storage, int warp) {
    if (warp == kFirstScaleWarp) storage.zero_row[ptx::lane()] = 0;
  }

  static __device__ __forceinline__ void prefetch_early(const Parameters& parameters,
                                                        Shared& storage, int warp) {
    if (!Product::kKGrouped && warp == kConsumerWarps - 1) {
      prefetch_first_weights<Product>(parameters, storage.pipelines, storage.staging[warp]);
    }
  }

  static __device__ __forceinline__ void prefetch_for_tile(const Parameters&, const Tile&) {}

  static __device__ __forceinline__ void load_scales(const Parameters& parameters, Shared& storage,
                                                     int index) {
    run_scale_loader<Geometry, Product>(parameters, storage, index);
  }

  static __device__ __forceinline__ bool consume(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    return Consumer<Geometry, Product, Epilogue>(parameters, storage, warp).run();
  }
};

}  // namespace ragtile::gpu::sm90
