// Brings the scales of microscaled weights.
#pragma once

#include "cuda/gemm/sm90/mixed_input/storage.cuh"

namespace ragtile::gpu::sm90 {

// One warp serves one n subtile, and converts each scale once, where four consumer lanes would each
// do so. A lane takes whole rows. It loads for several k blocks at once, since a load takes about
// as long as a k block. It loads only half of its rows at a time, since more lines than the L1 can
// have in flight would hold up the consumers' reads of shared memory.
template <class Operands, class Product>
class MicroscaleLoader {
  using Format = typename Operands::WeightFormat;
  using Geometry = typename Operands::Geometry;
  static constexpr int kRowsEach = 2;
  static constexpr int kRowScales = Geometry::kBlockK / Format::kBlockColumns;  // in a k block
  static constexpr int kBlocksPerRound = Geometry::kStages;
  static constexpr int kBlocksAhead = 2 * kBlocksPerRound;
  static constexpr int kWordScales = formats::Swizzle::kTileColumns;  // adjacent in either layout
  static constexpr int kWords = kBlocksPerRound * kRowScales / kWordScales;

  using Codes = uint32_t[kRowsEach][kWords];

 public:
  __device__ MicroscaleLoader(const MixedInputParameters& parameters, int n_subtile)
      : parameters_(parameters),
        weights_(parameters.quantized_weights),
        n_subtile_(n_subtile),
        blocks_(ceil_div(weights_.columns, Format::kBlockColumns)),
        piece_bytes_(ptx::uniform(longest_piece())) {}

  // For the scheduler, which knows a tile before this warp is free for it.
  __device__ __forceinline__ void prefetch_start(const Tile& tile) const {
#pragma unroll 1
    for (int round = 0; round < kBlocksAhead; round += kBlocksPerRound) prefetch(tile, round);
  }

  // Returns a function that loads a tile's rounds in turn. It takes a round's first k block, and
  // `scales_at`, which gives the scales of that k block and the next ones.
  __device__ __forceinline__ auto rounds_of(const Tile& tile) const {
    const int first_row = tile.column + n_subtile_ * Geometry::kSubtileColumns + ptx::laneid();
    const int rows = n_subtile_ < tile.n_subtiles ? weights_.data.rows - first_row : 0;
    const uint8_t* first = code_at(tile.group, first_row, 0);
    return [=, this, &tile](int round, auto scales_at) mutable {
#pragma unroll 1
      for (int row = 0; row < Geometry::kSubtileColumns; row += kRowsEach * kWarpThreads) {
        Codes codes = {};
        const auto start_of = [&](int i) {
          return below(first, first_row, row + i * kWarpThreads);
        };
        load(start_of, rows - row, blocks_ - round * kRowScales, codes);
#pragma unroll
        for (int k_block = 0; k_block < kBlocksPerRound; ++k_block) {
          auto* const out =
              scales_at(k_block).b[n_subtile_] + row + Operands::Scales::index_in_b(ptx::laneid());
#pragma unroll
          for (int i = 0; i < kRowsEach; ++i)
            out[i * kWarpThreads] = Operands::WeightScales::of(codes[i], k_block);
        }
      }
      prefetch(tile, round + kBlocksAhead);
      first += kWords * word_step_;
    };
  }

 private:
  [[nodiscard]] __device__ const uint8_t* code_at(int group, int row, int block) const {
    return &weights_.scale_at<Format>(group, stored_b_row<Product>(parameters_, row), block)->code;
  }

  // The code that is a multiple of 32 rows below one in row `row`. Interleaved rows are not evenly
  // spaced in the swizzled layout.
  [[nodiscard]] __device__ const uint8_t* below(const uint8_t* code, int row, int rows) const {
    if (!Product::kInterleavesB || !weights_.swizzled)
      return code + rows / kWarpThreads * row_step_;
    return code + (code_at(0, row + rows, 0) - code_at(0, row, 0));
  }

  [[nodiscard]] __device__ int64_t step_to(int row, int block) const {
    return code_at(0, row, block) - code_at(0, 0, 0);
  }

  // Asks the L2 for a round's scales. Lanes differ in their word, to cover a swizzle's lines too.
  __device__ __forceinline__ void prefetch(const Tile& tile, int round) const {
    const int lane = ptx::laneid();
    const int row = tile.column + n_subtile_ * Geometry::kSubtileColumns + lane;
    const int block = round * kRowScales + lane % kWords * kWordScales;
    const int rows = block < blocks_ && n_subtile_ < tile.n_subtiles ? weights_.data.rows - row : 0;
    const uint8_t* const first = code_at(tile.group, row, block);
#pragma unroll
    for (int i = 0; i < Geometry::kSubtileColumns; i += kWarpThreads) {
      if (i < rows) ptx::prefetch_to_l2(below(first, row, i));
    }
  }

  // The longest load that is always aligned and never passes a row's end, since the padding of
  // swizzled scales may hold anything.
  [[nodiscard]] __device__ int longest_piece() const {
    const View& scales = weights_.scales;
    const int64_t adjacent = scales.column_stride != 1 ? 1
                             : weights_.swizzled       ? kWordScales
                                                       : sizeof(uint4);
    const auto edges =
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(scales.data) | scales.matrix_stride |
                              scales.row_stride | blocks_ | adjacent);
    return static_cast<int>(edges & -edges);
  }

  // `rows` and `blocks` say how far the matrix goes on from `start_of(0)`. What lies past it stays
  // zero.
  template <int kBytes = min(sizeof(uint4), sizeof(Codes) / kRowsEach)>
  __device__ __forceinline__ void load(auto start_of, int rows, int blocks, Codes& codes) const {
    if constexpr (kBytes > 1) {
      if (piece_bytes_ < kBytes) return load<kBytes / 2>(start_of, rows, blocks, codes);
    }
    constexpr int kStride = ceil_div(kBytes, kWordScales);
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      const int inside = row * kWarpThreads < rows ? blocks : 0;
      const uint8_t* word = start_of(row);
#pragma unroll
      for (int i = 0; i < kWords; i += kStride, word += kStride * word_step_) {
        ptx::keep_in_register(word);  // or each offset would take a register
#pragma unroll
        for (int byte = 0; byte < kWordScales; byte += kBytes) {
          if (i * kWordScales + byte >= inside) continue;
          uint32_t piece[kStride];
          ptx::ld_global_l2_128b<kBytes>(word + (kBytes > 1 ? byte : byte * step_to(0, 1)), piece);
#pragma unroll
          for (int j = 0; j < kStride; ++j) codes[row][i + j] |= piece[j] << 8 * byte;
        }
      }
    }
  }

  const GemmParameters& parameters_;
  const QuantizedView& weights_;
  int n_subtile_;
  int blocks_;
  int piece_bytes_;
  int64_t row_step_ = step_to(kWarpThreads, 0);
  int64_t word_step_ = step_to(0, kWordScales);
};

}  // namespace ragtile::gpu::sm90
