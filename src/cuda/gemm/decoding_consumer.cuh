// The warps that multiply microscaled weights. Only wgmma's first operand can come from registers,
// so the weights are that one and the result is transposed. A warpgroup takes one panel.
#pragma once

#include "cuda/gemm/decoders.cuh"
#include "cuda/gemm/decoding_storage.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {

template <class Out, class Format>
class DecodingConsumer {
  using Tiling = plan::Decoding<Format>;
  using Stage = DecodingStage<Tiling>;
  using CodeDecoder = Decoder<typename Format::Element>;

  // A thread's two rows in each of two wgmmas are four neighbouring weight rows. So it holds four
  // neighbouring columns of the output, and stores them with no staging.
  static constexpr int kProducts = Tiling::kPanelColumns / plan::kSlabRows;
  static constexpr int kColumnsEach = 2 * kProducts;
  static constexpr int kChunks = Tiling::kWeightRowBytes / sizeof(uint4);
  static constexpr int kStepDepth = ptx::kWgmmaDepth / sizeof(formats::BFloat16);

  template <int kRows>
  using Sums = ptx::Fragment<kRows>[kProducts];
  using Scales = RowScales<Format>[kColumnsEach];
  using Decoded = uint2[CodeDecoder::kSteps][kColumnsEach];  // 16 bytes of each row

 public:
  __device__ DecodingConsumer(const DecodingParameters& parameters,
                              DecodingStorage<Format>& storage, int warp)
      : parameters_(parameters),
        storage_(storage),
        cursor_(storage.rings.stage_ring),
        decoder_(parameters.quantized.high_first),
        slices_(plan::Decoded<Format>(parameters.problem).depth(0).slices),
        panel_(warp / kWarpgroupWarps),
        own_column_((warp % kWarpgroupWarps * kWarpThreads + ptx::lane()) / ptx::kRowLanes *
                    kColumnsEach) {}

  // Returns whether the groups were valid.
  __device__ __forceinline__ bool run() {
    const plan::Tile end = for_each_tile(storage_.rings, [&](const plan::Tile& tile) {
      cursor_.make_uniform();
      if (panel_ >= tile.panels) return keep_step<Tiling>(cursor_, slices_);
      if (tile.rows <= 16) return multiply<16>(tile);
      if (tile.rows <= 32) return multiply<32>(tile);
      if (tile.rows <= 64) return multiply<64>(tile);
      multiply<128>(tile);
    });
    return end.group != plan::Tile::kBadGroups;
  }

 private:
  // Half of the threads take each two rows in the other order, to spread a warp over the banks.
  [[nodiscard]] __device__ bool swaps_rows() const { return own_column_ / 8 % 2 != 0; }
  [[nodiscard]] __device__ uint32_t weight_row(int i) const {
    return own_column_ + (i % 2 != swaps_rows()) + i / 2 * 2;
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(const plan::Tile& tile) {
    const float global_scale = parameters_.quantized.context<Format>(tile.group).global_scale;
    Sums<kRows> sums = {};
    Scales scales;
    Decoded first;
    const auto begin_stage = [&] {
      cursor_.wait_until_full();
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        scales[i] = storage_.scales_at(cursor_.step(), panel_)[weight_row(i)];
      }
      decode(scales, 0, first);
    };

    // No product is waited for until the next chunk has been decoded.
    if (slices_ > 0) begin_stage();
#pragma unroll 1
    for (int left = slices_; left > 0; --left) {
      start_products<kRows>(sums, first, 0);
#pragma unroll
      for (int chunk = 1; chunk < kChunks; ++chunk) {
        Decoded next;
        decode(scales, chunk, next);
        start_products<kRows>(sums, next, chunk);
      }
      ptx::Barrier& empty = cursor_.empty();
      cursor_.advance();
      ptx::wgmma_wait<kChunks - 1>();
      if (left > 1) begin_stage();
      ptx::wgmma_wait();
      __syncwarp();
      release_stage<Tiling>(empty);
    }
#pragma unroll
    for (auto& fragment : sums) ptx::claim(fragment);
    store<kRows>(sums, global_scale * CodeDecoder::kShrunkBy, tile);
  }

  // The swizzle is applied in two parts, of which the second is known at compile time.
  [[nodiscard]] __device__ __forceinline__ uint4 codes_of(const Stage& stage, int i,
                                                          int chunk) const {
    const uint32_t known = ptx::swizzled_half_row(i, chunk);
    const uint4* first =
        &stage.panels[panel_][weight_row(i % 2)][ptx::swizzled_half_row(own_column_, known & 2)];
    return first[i / 2 * 2 * kChunks + known % 2];
  }

  __device__ __forceinline__ void decode(const Scales& scales, int chunk, Decoded& decoded) const {
    const Stage& stage = storage_.stages[cursor_.slot()];
#pragma unroll
    for (int step = 0; step < CodeDecoder::kSteps; ++step) {
      const int block = (chunk * CodeDecoder::kSteps + step) * kStepDepth / Format::kBlockColumns;
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        const uint32_t scale = ptx::repeat_half(scales[i].pairs[block / 2], block % 2);
        decoded[step][i] = decoder_.decode(codes_of(stage, i, chunk), step, scale);
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void start_products(Sums<kRows>& sums, const Decoded& decoded,
                                                 int chunk) const {
    const Stage& stage = storage_.stages[cursor_.slot()];
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < CodeDecoder::kSteps; ++step) {
      const int byte = (chunk * CodeDecoder::kSteps + step) * ptx::kWgmmaDepth;
      const ptx::SharedOperand rows =
          ptx::SharedOperand(stage.slabs)
              .after(byte / plan::kSharedRowBytes, plan::kTileRows * plan::kSharedRowBytes);
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const uint2 first = decoded[step][2 * product];
        const uint2 second = decoded[step][2 * product + 1];
        ptx::wgmma_bf16(sums[product], {first.x, second.x, first.y, second.y},
                        rows.descriptor(byte % plan::kSharedRowBytes));
      }
    }
    ptx::wgmma_commit();
  }

  template <int kRows>
  __device__ __forceinline__ void store(const Sums<kRows>& sums, float global_scale,
                                        const plan::Tile& tile) const {
    const plan::GemmProblem& problem = parameters_.problem;
    const uint32_t column = tile.column + panel_ * Tiling::kPanelColumns + own_column_;
    float bias[kColumnsEach] = {};
    if (problem.bias.present()) {
      plan::visit_float(problem.bias.dtype, [&]<class Number>(Number) {
        Run<Number, kColumnsEach> run;
        run.load(problem.bias, {0, static_cast<uint32_t>(tile.group), column});
        run.unpack(bias);
      });
    }
    const int first_row = ptx::fresh_lane() % ptx::kRowLanes * 2;
    const auto store_rows = [&](auto store_row) {
#pragma unroll
      for (int i = 0; i < kRows / ptx::kRowLanes; ++i) {
        float values[kColumnsEach];
#pragma unroll
        for (int j = 0; j < kColumnsEach; ++j) {
          const auto& product = sums[j / 2];
          const float sum = swaps_rows() ? product.in_row(1 - j % 2, i) : product.in_row(j % 2, i);
          values[j] = fmaf(sum, global_scale, bias[j]);
        }
        Run<Out, kColumnsEach> run;
        run.pack(values);
        const int row = i / 2 * 8 + i % 2;
        if (row < tile.rows - first_row) store_row(run, row);
      }
    };
    const plan::View out = problem.out.with_dense_rows();
    const uint32_t top = tile.row + first_row;
    if (Run<Out, kColumnsEach>::is_whole_in_every_row(out, column)) {
      Out* const first = out.at<Out>(0, top, column);
      store_rows([&](const auto& run, int row) { run.store_whole(first + row * out.row_stride); });
    } else {
      store_rows([&](const auto& run, int row) { run.store(out, {0, top + row, column}); });
    }
  }

  const DecodingParameters& parameters_;
  DecodingStorage<Format>& storage_;
  RingCursor<Tiling::kStages> cursor_;
  CodeDecoder decoder_;
  int slices_;
  int panel_;
  uint32_t own_column_;  // in the panel
};

}  // namespace ragtile::gpu
