// The two warps that bring the scales of microscaled weights.
#pragma once

#include "cuda/gemm/decoders.cuh"
#include "cuda/gemm/decoding_storage.cuh"

namespace ragtile::gpu {

// One warp serves one panel, and converts each scale once where four consumer lanes would each do
// so. A lane takes whole rows. It loads for several slices at once, since a load takes about as
// long as a slice; but for half of its rows, since more lines than the L1 can have in flight would
// hold up the consumers' reads of shared memory.
template <class Format>
class MicroscaleLoader {
  using Tiling = plan::Decoding<Format>;
  static constexpr int kRowsEach = 2;
  static constexpr int kPairs = RowScales<Format>::kPairs;
  static constexpr int kRoundSlices = Tiling::kStages;
  static constexpr int kSlicesAhead = 2 * kRoundSlices;
  static constexpr int kWordScales = formats::Swizzle::kTileColumns;  // adjacent in either layout
  static constexpr int kWords = kRoundSlices * kPairs * 2 / kWordScales;

  using Codes = uint32_t[kRowsEach][kWords];

 public:
  __device__ MicroscaleLoader(const DecodingParameters& parameters, int panel)
      : weights_(parameters.quantized),
        slices_(plan::Decoded<Format>(parameters.problem).depth(0).slices),
        panel_(panel),
        blocks_(ceil_div(weights_.columns, Format::kBlockColumns)),
        piece_bytes_(ptx::uniform(longest_piece())) {}

  // For the scheduler, which knows a tile before this warp is free for it.
  __device__ __forceinline__ void prefetch_start(const plan::Tile& tile) const {
#pragma unroll 1
    for (int round = 0; round < kSlicesAhead; round += kRoundSlices) prefetch(tile, round);
  }

  __device__ __forceinline__ void run(DecodingStorage<Format>& storage) const {
    RingCursor cursor(storage.rings.stage_ring);
    for_each_tile(storage.rings, [&](const plan::Tile& tile) {
      const int first_row = tile.column + panel_ * Tiling::kPanelColumns + ptx::fresh_lane();
      const int rows = panel_ < tile.panels ? weights_.data.rows - first_row : 0;
      const uint8_t* first = code_at(tile.group, first_row, 0);
#pragma unroll 1
      for (int round = 0; round < slices_; round += kRoundSlices, first += kWords * word_step_) {
#pragma unroll 1
        for (int row = 0; row < Tiling::kPanelColumns; row += kRowsEach * kWarpThreads) {
          Codes codes = {};
          load(first + row / kWarpThreads * row_step_, rows - row, blocks_ - round * kPairs * 2,
               codes);
#pragma unroll
          for (int slice = 0; slice < kRoundSlices; ++slice) {
            convert(codes, slice,
                    storage.scales_at(cursor.step() + slice, panel_) + row + ptx::fresh_lane());
          }
        }
        prefetch(tile, round + kSlicesAhead);
#pragma unroll 1
        for (int left = lesser(slices_ - round, kRoundSlices); left > 0; --left, cursor.advance()) {
          cursor.wait_until_empty();
          __syncwarp();
          if (ptx::elect_one()) cursor.full().arrive();
        }
      }
    });
  }

 private:
  static __device__ __forceinline__ void convert(const Codes& codes, int slice,
                                                 RowScales<Format>* out) {
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      RowScales<Format> scales;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int pair = slice * kPairs + i;
        scales.pairs[i] = decode_pair(typename Format::Scale{}, codes[row][pair / 2], pair % 2);
      }
      out[row * kWarpThreads] = scales;
    }
  }

  [[nodiscard]] __device__ const uint8_t* code_at(int group, int row, int block) const {
    return &weights_.scale_at<Format>(group, row, block)->code;
  }

  [[nodiscard]] __device__ int64_t step_to(int row, int block) const {
    return code_at(0, row, block) - code_at(0, 0, 0);
  }

  // Asks the L2 for a round's scales. Lanes differ in their word, to cover a swizzle's lines too.
  __device__ __forceinline__ void prefetch(const plan::Tile& tile, int round) const {
    const int lane = ptx::fresh_lane();
    const int row = tile.column + panel_ * Tiling::kPanelColumns + lane;
    const int block = round * kPairs * 2 + lane % kWords * kWordScales;
    const int rows = block < blocks_ && panel_ < tile.panels ? weights_.data.rows - row : 0;
    const uint8_t* next = code_at(tile.group, row, block);
#pragma unroll
    for (int i = 0; i < Tiling::kPanelColumns; i += kWarpThreads, next += row_step_) {
      if (i < rows) ptx::prefetch_to_l2(next);
    }
  }

  // That is always aligned, and has no byte past a row's end: a swizzle's padding may hold
  // anything.
  [[nodiscard]] __device__ int longest_piece() const {
    const plan::View& scales = weights_.scales;
    const int64_t adjacent = scales.column_stride != 1 ? 1
                             : weights_.swizzled       ? kWordScales
                                                       : sizeof(uint4);
    const auto edges =
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(scales.data) | scales.matrix_stride |
                              scales.row_stride | blocks_ | adjacent);
    return static_cast<int>(edges & -edges);
  }

  // `rows` and `blocks` say how far the matrix goes on from `first`. What lies past it stays zero.
  template <int kBytes = lesser(sizeof(uint4), sizeof(Codes) / kRowsEach)>
  __device__ __forceinline__ void load(const uint8_t* first, int rows, int blocks,
                                       Codes& codes) const {
    if constexpr (kBytes > 1) {
      if (piece_bytes_ < kBytes) return load<kBytes / 2>(first, rows, blocks, codes);
    }
    constexpr int kStride = ceil_div(kBytes, kWordScales);
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row, first += row_step_) {
      const int inside = row * kWarpThreads < rows ? blocks : 0;
      const uint8_t* word = first;
#pragma unroll
      for (int i = 0; i < kWords; i += kStride, word += kStride * word_step_) {
        ptx::keep_in_register(word);  // or all the offsets would be, in its place
#pragma unroll
        for (int byte = 0; byte < kWordScales; byte += kBytes) {
          if (i * kWordScales + byte >= inside) continue;
          uint32_t piece[kStride];
          ptx::load_with_line<kBytes>(word + (kBytes > 1 ? byte : byte * step_to(0, 1)), piece);
#pragma unroll
          for (int j = 0; j < kStride; ++j) codes[row][i + j] |= piece[j] << 8 * byte;
        }
      }
    }
  }

  const plan::QuantizedView& weights_;
  int slices_;
  int panel_;
  int blocks_;
  int piece_bytes_;
  int64_t row_step_ = step_to(kWarpThreads, 0);
  int64_t word_step_ = step_to(0, kWordScales);
};

}  // namespace ragtile::gpu
