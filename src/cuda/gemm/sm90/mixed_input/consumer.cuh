// The consumer warps of mixed input. Only wgmma's A operand can come from registers,
// so the decoded weights are A and the result is transposed. A warpgroup takes one n subtile.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"
#include "cuda/gemm/weight_decoders.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu::sm90 {

template <class Out, class Format>
class MixedInputConsumer {
  using Geometry = MixedInputGeometry<Format>;
  using Stage = MixedInputStage<Geometry>;
  using CodeDecoder = Decoder<typename Format::Element>;

  // A thread's two rows in each of two wgmmas are four neighbouring weight rows. So it holds four
  // neighbouring columns of the output, and stores them with no staging.
  static constexpr int kProducts = Geometry::kSubtileColumns / kSubtileRows;
  static constexpr int kColumnsEach = 2 * kProducts;
  static constexpr int kChunks = Geometry::kWeightRowBytes / sizeof(uint4);
  static constexpr int kWgmmaK = ptx::kWgmmaKBytes / sizeof(formats::BFloat16);

  template <int kRows>
  using Accumulators = ptx::Fragment<kRows>[kProducts];
  using Scales = RowScales<Format>[kColumnsEach];
  using Decoded = uint2[CodeDecoder::kMmas][kColumnsEach];  // 16 bytes of each row

 public:
  __device__ MixedInputConsumer(const MixedInputParameters& parameters,
                                MixedInputStorage<Format>& storage, int warp)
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
  // Half of the threads take each two rows in the other order, to spread a warp over the banks.
  [[nodiscard]] __device__ bool swaps_rows() const { return own_column_ / 8 % 2 != 0; }
  [[nodiscard]] __device__ uint32_t weight_row(int i) const {
    return own_column_ + (i % 2 != swaps_rows()) + i / 2 * 2;
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    const float global_scale =
        parameters_.quantized_weights.context<Format>(tile.group).global_scale;
    Accumulators<kRows> accumulator = {};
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
    store<kRows>(accumulator, global_scale * CodeDecoder::kShrunkBy, tile);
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
  __device__ __forceinline__ void issue_wgmmas(Accumulators<kRows>& accumulator,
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

  template <int kRows>
  __device__ __forceinline__ void store(const Accumulators<kRows>& accumulator, float global_scale,
                                        const Tile& tile) const {
    const GemmProblem& problem = parameters_.problem;
    const uint32_t column = tile.column + n_subtile_ * Geometry::kSubtileColumns + own_column_;
    float bias[kColumnsEach] = {};
    if (problem.bias.present()) {
      visit_float(problem.bias.dtype, [&]<class Number>(Number) {
        Vector<Number, kColumnsEach> vector;
        vector.load(problem.bias, {0, static_cast<uint32_t>(tile.group), column});
        vector.unpack(bias);
      });
    }
    const int first_row = ptx::laneid() % ptx::kRowLanes * 2;
    const auto store_rows = [&](auto store_row) {
#pragma unroll
      for (int i = 0; i < kRows / ptx::kRowLanes; ++i) {
        float values[kColumnsEach];
#pragma unroll
        for (int j = 0; j < kColumnsEach; ++j) {
          const auto& product = accumulator[j / 2];
          const float sum = swaps_rows() ? product.in_row(1 - j % 2, i) : product.in_row(j % 2, i);
          values[j] = fmaf(sum, global_scale, bias[j]);
        }
        Vector<Out, kColumnsEach> vector;
        vector.pack(values);
        const int row = i / 2 * 8 + i % 2;
        if (row < tile.rows - first_row) store_row(vector, row);
      }
    };
    const View out = problem.out.with_dense_rows();
    const uint32_t top = tile.row + first_row;
    if (Vector<Out, kColumnsEach>::is_whole_in_every_row(out, column)) {
      Out* const first = out.at<Out>(0, top, column);
      store_rows(
          [&](const auto& vector, int row) { vector.store_whole(first + row * out.row_stride); });
    } else {
      store_rows([&](const auto& vector, int row) { vector.store(out, {0, top + row, column}); });
    }
  }

  const MixedInputParameters& parameters_;
  MixedInputStorage<Format>& storage_;
  PipelineState<Geometry::kStages> pipeline_;
  CodeDecoder decoder_;
  int k_blocks_;
  int n_subtile_;
  uint32_t own_column_;  // in the n subtile
};

}  // namespace ragtile::gpu::sm90
