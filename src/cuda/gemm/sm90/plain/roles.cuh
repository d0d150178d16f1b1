// Plain BF16 weights. Their stages have the bytes of block FP8's, and their warps and barriers are
// those of block_fp8/roles.cuh, but there are no scales to load.
#pragma once

#include "cuda/gemm/sm90/block_fp8/roles.cuh"

namespace ragtile::gpu::sm90 {

// wgmma reads both operands from shared memory, and accumulates over all of K.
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
  // One wgmma spans the consumer's n subtiles, so that it reads the rows once. A stage is released
  // when the next one's wgmmas have been issued.
  template <int kOwnSubtiles>
  __device__ __forceinline__ void multiply(const WarpgroupWork& work, const Destination& to) {
    using Subtile = ptx::Fragment<Geometry::kSubtileColumns>;
    ptx::Fragment<kOwnSubtiles * Geometry::kSubtileColumns> sums = {};
    const ptx::MatrixDescriptor rows(&storage_.stages[0].a[work.m_subtile]);
    const ptx::MatrixDescriptor weights(&storage_.stages[0].b[work.first_n_subtile]);
    ptx::Mbarrier* in_use = nullptr;
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks_; ++k_block, pipeline_.advance()) {
      pipeline_.wait_until_full();
      const auto in_stage = [&](ptx::MatrixDescriptor first, int byte) {
        return first.after(pipeline_.stage_index(), sizeof(Stage<Geometry>)).descriptor(byte);
      };
      ptx::wgmma_fence();
#pragma unroll
      for (int byte = 0; byte < kSharedRowBytes; byte += ptx::kWgmmaKBytes)
        ptx::wgmma_bf16(sums, in_stage(rows, byte), in_stage(weights, byte));
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (k_block > 0) release_stage<Geometry>(*in_use);
      in_use = &pipeline_.empty();
    }
    ptx::wgmma_wait_group();
    ptx::fence_operand(sums);
    if (k_blocks_ > 0) release_stage<Geometry>(*in_use);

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
