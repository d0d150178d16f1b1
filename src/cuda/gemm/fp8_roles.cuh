// What the warps do when both operands are block FP8.
#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/kernel.cuh"
#include "cuda/gemm/scale_loader.cuh"

namespace ragtile::gpu {

template <class TilingType, class ProductType, class Epilogue>
struct Fp8Roles {
  using Tiling = TilingType;
  using Product = ProductType;
  using Out = typename Epilogue::Out;
  using Parameters = typename Epilogue::Parameters;
  using Shared = Storage<Tiling>;

  static constexpr int kProducerRegisters = 40;
  static constexpr int kScaleArrivals = plan::kTileRows / plan::kWarpRows;

  static __device__ __forceinline__ void set_up(Shared& storage, int warp) {
    if (warp == kFirstScaleWarp) storage.zero_row[ptx::lane()] = 0;
  }

  static __device__ __forceinline__ void warm_up(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    if (!Product::kRaggedDepth && warp == kConsumerWarps - 1) {
      prefetch_first_weights<Product>(parameters, storage.rings, storage.staging[warp]);
    }
  }

  static __device__ __forceinline__ void announce(const Parameters&, const plan::Tile&) {}

  static __device__ __forceinline__ void load_scales(const Parameters& parameters, Shared& storage,
                                                     int index) {
    run_scale_loader<Tiling, Product>(parameters, storage, index);
  }

  static __device__ __forceinline__ bool consume(const Parameters& parameters, Shared& storage,
                                                 int warp) {
    return Consumer<Tiling, Product, Epilogue>(parameters, storage, warp).run();
  }
};

template <class Tiling, class Product>
void launch_gemm(const DeviceScope& scope, const plan::GemmProblem& problem, int sms) {
  const GemmParameters parameters = make_parameters(scope, problem, Tiling::kPanelColumns);
  plan::visit_float(problem.out.dtype, [&]<class Out>(Out) {
    launch_roles<Fp8Roles<Tiling, Product, Epilogue<Out, Tiling, Product>>>(scope, parameters, sms);
  });
}

}  // namespace ragtile::gpu
