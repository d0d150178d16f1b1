// Plain BF16 weights. Their stages have the bytes of block FP8's, and their warps and barriers are
// those of block_fp8/roles.cuh, but there are no scales to load.
#pragma once

#include "cuda/gemm/sm90/block_fp8/roles.cuh"
#include "cuda/gemm/sm90/plain/mainloop.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry, GemmProduct Product, sm90::Epilogue<Geometry> Epilogue>
class PlainConsumer {
 public:
  __device__ PlainConsumer(const typename Epilogue::Parameters& parameters,
                           Storage<Geometry>& storage, int warp)
      : storage_(storage),
        epilogue_(parameters, storage.staging[warp]),
        pipeline_(storage.pipelines.operand_barriers),
        k_blocks_(Product(parameters.problem).k_range(0).k_blocks),
        warp_(warp) {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const Tile end = for_each_tile(storage_.pipelines, [&](const Tile& tile) {
      pipeline_.make_uniform();
      const WarpgroupWork work = Product::template work<Geometry>(tile, warp_ / kWarpgroupWarps);
      const Destination to = destination_of<Geometry>(tile, work, warp_ % kWarpgroupWarps);
      if (work.n_subtiles == 2) return multiply<2>(work, to);
      if (work.n_subtiles == 1) return multiply<1>(work, to);
      skip_stages<Geometry>(pipeline_, k_blocks_);
    });
    epilogue_.wait_for_staging();
    return end.group != Tile::kBadGroups;
  }

 private:
  // One wgmma spans the consumer's n subtiles, so that it reads the rows once.
  template <int kOwnSubtiles>
  __device__ __forceinline__ void multiply(const WarpgroupWork& work, const Destination& to) {
    using Subtile = ptx::Fragment<Geometry::kSubtileColumns>;
    ptx::Fragment<kOwnSubtiles * Geometry::kSubtileColumns> sums = {};
    const StagedOperands operands{
        ptx::MatrixDescriptor(&storage_.stages[0].a[work.m_subtile]),
        ptx::MatrixDescriptor(&storage_.stages[0].b[work.first_n_subtile]),
        sizeof(Stage<Geometry>)};
    multiply_plain(sums, operands, pipeline_, k_blocks_,
                   [](ptx::Mbarrier& empty) { release_stage<Geometry>(empty); });

    Subtile accumulator[kOwnSubtiles];
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i)
      accumulator[i / Subtile::kSize].values[i % Subtile::kSize] = sums.values[i];
    epilogue_.store(accumulator, to);
  }

  Storage<Geometry>& storage_;
  Epilogue epilogue_;
  PipelineState<Geometry::kStages> pipeline_;
  int k_blocks_;
  int warp_;
};

template <class Geometry, class Product, class Epilogue>
struct PlainRoles : Fp8Roles<Geometry, Product, Epilogue> {
  static constexpr int kScaleArrivals = 0;

  static __device__ __forceinline__ void load_scales(const GemmParameters&,
                                                     Storage<Geometry>& storage, int) {
    for_each_tile(storage.pipelines, [](const Tile&) {});
  }

  static __device__ __forceinline__ bool consume(const typename Epilogue::Parameters& parameters,
                                                 Storage<Geometry>& storage, int warp) {
    return PlainConsumer<Geometry, Product, Epilogue>(parameters, storage, warp).run();
  }
};

}  // namespace ragtile::gpu::sm90
