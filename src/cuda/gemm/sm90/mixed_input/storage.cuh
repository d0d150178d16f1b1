// The shared memory of the mixed-input kernels, and what each kind of rows must say about it.
#pragma once

#include "cuda/gemm/decoders/decoder.cuh"
#include "cuda/gemm/sm90/row_gather.cuh"
#include "cuda/gemm/transposed_epilogues.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu::sm90 {

// The weight rows of a consumer thread. To spread a warp over the banks, threads take their rows in
// `kOrders` different orders. Loads of 16 bytes need two. Narrower ones need four, which costs more
// address arithmetic.
template <int kOrders>
struct OwnWeights {
  int n_subtile;
  uint32_t first;  // in the n subtile

  // A thread takes its row i ^ flip as number i.
  static __device__ uint32_t flip_of(uint32_t row) { return row / 8 % kOrders; }

  // Product p has rows 2p and 2p + 1.
  [[nodiscard]] __device__ uint32_t row(int i) const { return first + (i ^ flip_of(first)); }

  // Where a byte is in one of the four 16-byte chunks of row i. The swizzle is applied in two
  // parts. The second is known at compile time, and is simply added where no thread has its bits
  // set.
  template <class Codes>
  [[nodiscard]] __device__ __forceinline__ const Codes* codes(const auto& stage, int i, int chunk,
                                                              uint32_t byte = 0) const {
    const uint32_t own_bits = ptx::swizzled_64(kOrders - 1, 2);
    const uint32_t own =
        ptx::shared_address(stage.b[n_subtile]) + ptx::swizzled_64(row(0), 0) + byte;
    const uint32_t known = ptx::swizzled_64(i, chunk);
    return static_cast<const Codes*>(
        __cvta_shared_to_generic((own ^ (known & own_bits)) + (known & ~own_bits)));
  }
};

template <class Geometry>
struct MixedInputStage {
  Box<kSubtileRows> a[Geometry::kRowBoxes * kMSubtiles];
  uint4 b[kNSubtiles][Geometry::kSubtileColumns][Geometry::kWeightRowBytes / sizeof(uint4)];
};

// One k block of a pair of formats, as a consumer warp multiplies it. `begin` may read the next
// stage while the wgmmas that `issue` leaves in flight still run, and `finish` waits for those.
// A KBlock must initialize its members, or the compiler keeps those of every width in registers.
template <class Type, class Stage = MixedInputStage<typename Type::Geometry>>
concept MixedInputOperands =
    requires(const typename Type::Decoder decoder, typename Type::template KBlock<16> k_block,
             TransposedAccumulator<16>& accumulator, const Stage& stage,
             const typename Type::Scales& scales, const typename Type::OwnWeights& own) {
      requires WeightDecoder<typename Type::Decoder>;
      scales.b[0][scales.index_in_b(0)];  // StagedScales for each n subtile and row
      requires std::constructible_from<decltype(k_block), decltype((decoder)), decltype(own)>;
      k_block.begin(stage, scales);
      k_block.issue(accumulator, stage, scales);
      k_block.finish(accumulator, scales, /*is_last=*/true);
    };

template <MixedInputOperands Operands>
struct MixedInputStorage {
  using Geometry = typename Operands::Geometry;

  // Scales are written a whole pipeline ahead of their use, so they need twice the stages.
  static constexpr int kScaleStages = 2 * Geometry::kStages;

  MixedInputStage<Geometry> stages[Geometry::kStages];
  typename Operands::Scales scales[kScaleStages];
  int32_t scratch[512];
  Pipelines<Geometry> pipelines;
  RowOffsets row_offsets;
  typename Operands::Decoder::Tables tables;

  [[nodiscard]] __device__ typename Operands::Scales& scales_at(uint32_t count) {
    return scales[count % kScaleStages];
  }
};

}  // namespace ragtile::gpu::sm90
