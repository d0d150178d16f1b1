// The warps that multiply microscaled weights. Only wgmma's first operand can come from registers,
// so the weights are that one and the result is transposed. A warpgroup takes one panel.
#pragma once

#include "cuda/gemm/decoding_storage.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {

template <class Out, class Format>
class DecodingConsumer {
  using Tiling = plan::Decoding<Format>;
  using Stage = DecodingStage<Format>;
  using CodeDecoder = Decoder<typename Format::Element>;

  // A thread's two rows in each of two wgmmas are four neighbouring weight rows. So it holds four
  // neighbouring columns of the output, and stores them with no staging.
  static constexpr int kProducts = Tiling::kPanelColumns / plan::kSlabRows;
  static constexpr int kColumnsEach = 2 * kProducts;
  static constexpr int kChunks = Tiling::kWeightRowBytes / sizeof(uint4);
  static constexpr int kStepDepth = ptx::kWgmmaDepth / sizeof(formats::BFloat16);

  template <int kRows>
  using Sums = ptx::Fragment<kRows>[kProducts];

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
  template <int kRows>
  __device__ __forceinline__ void multiply(const plan::Tile& tile) {
    Sums<kRows> sums = {};
#pragma unroll 1
    for (int slice = 0; slice < slices_; ++slice, cursor_.advance()) {
      cursor_.wait_until_full();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        start_chunk<kRows>(sums, storage_.stages[cursor_.slot()], chunk);
      }
      ptx::wgmma_wait();
      __syncwarp();
      release_stage<Tiling>(cursor_.empty());
    }
#pragma unroll
    for (auto& fragment : sums) ptx::claim(fragment);
    store<kRows>(sums, tile);
  }

  // Does not wait, so the next 16 bytes of each row are decoded while these are multiplied.
  template <int kRows>
  __device__ __forceinline__ void start_chunk(Sums<kRows>& sums, const Stage& stage,
                                              int chunk) const {
    uint2 decoded[CodeDecoder::kSteps][kColumnsEach];
#pragma unroll
    for (int step = 0; step < CodeDecoder::kSteps; ++step) {
      const int block = (chunk * CodeDecoder::kSteps + step) * kStepDepth / Format::kBlockColumns;
      alignas(uint4) uint32_t scales[kColumnsEach];
      reinterpret_cast<uint4&>(scales) = reinterpret_cast<const uint4&>(
          stage.scales[panel_][block][Stage::place_of(block, own_column_)]);
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        const uint32_t row = own_column_ + i;
        const uint4 codes = stage.panels[panel_][row][ptx::swizzled_half_row(row, chunk)];
        decoded[step][i] = decoder_.decode(codes, step, scales[i]);
      }
    }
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
  __device__ __forceinline__ void store(const Sums<kRows>& sums, const plan::Tile& tile) const {
    const plan::GemmProblem& problem = parameters_.problem;
    const uint32_t column = tile.column + panel_ * Tiling::kPanelColumns + own_column_;
    const float global_scale = parameters_.quantized.context<Format>(tile.group).global_scale;
    float bias[kColumnsEach] = {};
    if (problem.bias.present()) {
      plan::visit_float(problem.bias.dtype, [&]<class Number>(Number) {
        Run<Number, kColumnsEach> run;
        run.load(problem.bias, {0, static_cast<uint32_t>(tile.group), column});
        run.unpack(bias);
      });
    }
    const uint32_t first_row = ptx::fresh_lane() % ptx::kRowLanes * 2;
#pragma unroll
    for (int i = 0; i < kRows / ptx::kRowLanes; ++i) {
      const uint32_t row = first_row + i / 2 * 8 + i % 2;
      float values[kColumnsEach];
#pragma unroll
      for (int j = 0; j < kColumnsEach; ++j) {
        values[j] = fmaf(sums[j / 2].in_row(j % 2, i), global_scale, bias[j]);
      }
      Run<Out, kColumnsEach> run;
      run.pack(values);
      if (row < tile.rows) run.store(problem.out.with_dense_rows(), {0, tile.row + row, column});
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
