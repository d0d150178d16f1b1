// The consumer warps of mixed input. Only wgmma's A operand can come from registers,
// so the decoded weights are A and the result is transposed. A warpgroup takes one n subtile.
#pragma once

#include "cuda/gemm/sm90/mixed_input/epilogue.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"
#include "cuda/gemm/weight_decoders.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu::sm90 {

template <class Format, class Epilogue>
class MixedInputConsumer {
  using Geometry = MixedInputGeometry<Format>;
  using Stage = MixedInputStage<Geometry>;
  using CodeDecoder = Decoder<typename Format::Element>;

  using Parameters = typename Epilogue::Parameters;

  static constexpr int kProducts = Geometry::kSubtileColumns / kSubtileRows;
  static_assert(kColumnsEach == 2 * kProducts);
  static constexpr int kChunks = Geometry::kWeightRowBytes / sizeof(uint4);
  static constexpr int kWgmmaK = ptx::kWgmmaKBytes / sizeof(formats::BFloat16);

  using Scales = RowScales<Format>[kColumnsEach];
  using Decoded = uint2[CodeDecoder::kMmas][kColumnsEach];  // 16 bytes of each row

 public:
  __device__ MixedInputConsumer(const Parameters& parameters, MixedInputStorage<Format>& storage,
                                int warp)
      : parameters_(parameters),
        storage_(storage),
        pipeline_(storage.pipelines.operand_barriers),
        decoder_(parameters.quantized_weights.high_first),
        k_blocks_(MixedInput<Geometry>(parameters.problem).k_range(0).k_blocks),
        n_subtile_(warp / kWarpgroupWarps),
        own_column_((warp % kWarpgroupWarps * kWarpThreads + ptx::lane()) / ptx::kRowLanes *
                    kColumnsEach) {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const Tile end = for_each_tile(storage_.pipelines, [&](const Tile& tile) {
      pipeline_.make_uniform();
      if (n_subtile_ >= tile.n_subtiles) return skip_stages<Geometry>(pipeline_, k_blocks_);
      if (tile.rows <= 16) return multiply<16>(tile);
      if (tile.rows <= 32) return multiply<32>(tile);
      if (tile.rows <= 64) return multiply<64>(tile);
      multiply<128>(tile);
    });
    return end.group != Tile::kBadGroups;
  }

 private:
  [[nodiscard]] __device__ uint32_t weight_row(int i) const {
    return own_column_ + (i % 2 != swaps_rows(own_column_)) + i / 2 * 2;
  }

  [[nodiscard]] __device__ ThreadPatch patch_of(const Tile& tile) const {
    const int own_row = ptx::laneid() % ptx::kRowLanes * 2;
    return {static_cast<uint32_t>(tile.group),
            tile.column + n_subtile_ * Geometry::kSubtileColumns + own_column_,
            static_cast<uint32_t>(tile.row + own_row), tile.rows - own_row};
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    const float global_scale =
        parameters_.quantized_weights.template context<Format>(tile.group).global_scale;
    TransposedAccumulator<kRows> accumulator = {};
    Scales scales;
    Decoded first;
    const auto begin_stage = [&] {
      pipeline_.wait_until_full();
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        scales[i] = storage_.scales_at(pipeline_.count(), n_subtile_)[weight_row(i)];
      }
      decode(scales, 0, first);
    };

    // No wgmma is waited for until the next chunk has been decoded.
    if (k_blocks_ > 0) begin_stage();
#pragma unroll 1
    for (int left = k_blocks_; left > 0; --left) {
      issue_wgmmas<kRows>(accumulator, first, 0);
#pragma unroll
      for (int chunk = 1; chunk < kChunks; ++chunk) {
        Decoded next;
        decode(scales, chunk, next);
        issue_wgmmas<kRows>(accumulator, next, chunk);
      }
      ptx::Mbarrier& empty = pipeline_.empty();
      pipeline_.advance();
      ptx::wgmma_wait_group<kChunks - 1>();
      if (left > 1) begin_stage();
      ptx::wgmma_wait_group();
      __syncwarp();
      release_stage<Geometry>(empty);
    }
#pragma unroll
    for (auto& fragment : accumulator) ptx::fence_operand(fragment);
    Epilogue::template store<kRows>(parameters_, patch_of(tile), accumulator,
                                    global_scale * CodeDecoder::kShrunkBy);
  }

  // The swizzle is applied in two parts, of which the second is known at compile time.
  [[nodiscard]] __device__ __forceinline__ uint4 codes_of(const Stage& stage, int i,
                                                          int chunk) const {
    const uint32_t known = ptx::swizzled_half_row(i, chunk);
    const uint4* first =
        &stage.b[n_subtile_][weight_row(i % 2)][ptx::swizzled_half_row(own_column_, known & 2)];
    return first[i / 2 * 2 * kChunks + known % 2];
  }

  __device__ __forceinline__ void decode(const Scales& scales, int chunk, Decoded& decoded) const {
    const Stage& stage = storage_.stages[pipeline_.stage_index()];
#pragma unroll
    for (int mma = 0; mma < CodeDecoder::kMmas; ++mma) {
      const int block = (chunk * CodeDecoder::kMmas + mma) * kWgmmaK / Format::kBlockColumns;
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        const uint32_t scale = ptx::repeat_half(scales[i].pairs[block / 2], block % 2);
        decoded[mma][i] = decoder_.decode(codes_of(stage, i, chunk), mma, scale);
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void issue_wgmmas(TransposedAccumulator<kRows>& accumulator,
                                               const Decoded& decoded, int chunk) const {
    const Stage& stage = storage_.stages[pipeline_.stage_index()];
    ptx::wgmma_fence();
#pragma unroll
    for (int mma = 0; mma < CodeDecoder::kMmas; ++mma) {
      const int byte = (chunk * CodeDecoder::kMmas + mma) * ptx::kWgmmaKBytes;
      const ptx::MatrixDescriptor rows =
          ptx::MatrixDescriptor(stage.a).after(byte / kSharedRowBytes, kTileRows * kSharedRowBytes);
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const uint2 first = decoded[mma][2 * product];
        const uint2 second = decoded[mma][2 * product + 1];
        ptx::wgmma_bf16(accumulator[product], {first.x, second.x, first.y, second.y},
                        rows.descriptor(byte % kSharedRowBytes));
      }
    }
    ptx::wgmma_commit_group();
  }

  const Parameters& parameters_;
  MixedInputStorage<Format>& storage_;
  PipelineState<Geometry::kStages> pipeline_;
  CodeDecoder decoder_;
  int k_blocks_;
  int n_subtile_;
  uint32_t own_column_;  // in the n subtile
};

}  // namespace ragtile::gpu::sm90
