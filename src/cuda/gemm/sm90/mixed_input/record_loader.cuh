// Brings the weights' scale records, and stages them.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/gemm/sm90/mixed_input/storage.cuh"

namespace ragtile::gpu::sm90 {

// One warp serves one n subtile. A lane takes whole rows. It loads for several k blocks at once,
// since a load takes about as long as a k block. It loads only half of its rows at a time, since
// more lines than the L1 can have in flight would hold up the consumers' reads of shared memory.
template <class Operands, class Product, Part kPart = Part::kScales>
class RecordLoader {
  using Decoder = typename Operands::Decoder;
  using Records = gpu::Records<typename Decoder::Format, kPart>;
  using Geometry = typename Operands::Geometry;
  static constexpr int kRowsEach = 2;
  static constexpr int kBlockBytes = Records::bytes_for(Geometry::kBlockK);
  static constexpr int kBlocksPerRound = Geometry::kStages;
  static constexpr int kBlocksAhead = 2 * kBlocksPerRound;
  static constexpr int kWords = kBlocksPerRound * kBlockBytes / Records::kWord;

  using Words = uint32_t[kRowsEach][kWords];

 public:
  __device__ RecordLoader(const MixedInputParameters& parameters, int n_subtile)
      : parameters_(parameters),
        weights_(parameters.quantized_weights),
        n_subtile_(n_subtile),
        row_bytes_(static_cast<int>(Records::row_bytes(weights_))),
        piece_bytes_(ptx::uniform(Records::longest_load(weights_))) {}

  // For the scheduler, which knows a tile before this warp is free for it.
  __device__ __forceinline__ void prefetch_start(const Tile& tile) const {
#pragma unroll 1
    for (int round = 0; round < kBlocksAhead; round += kBlocksPerRound) prefetch(tile, round);
  }

  // Returns a function that loads a tile's rounds in turn. It takes a round's first k block, and
  // `scales_at`, which gives the scales of that k block and the next ones.
  __device__ __forceinline__ auto rounds_of(const Tile& tile, int first_round = 0) const {
    const int first_row = tile.column + n_subtile_ * Geometry::kSubtileColumns + ptx::laneid();
    const int rows = n_subtile_ < tile.n_subtiles ? weights_.data.rows - first_row : 0;
    const uint8_t* first = record_at(tile.group, first_row, first_round * kBlockBytes);
    return [=, this, &tile](int round, auto scales_at) mutable {
      Stager<Decoder, kPart> stage(weights_);
#pragma unroll 1
      for (int row = 0; row < Geometry::kSubtileColumns; row += kRowsEach * kWarpThreads) {
        Words words = {};
        const auto start_of = [&](int i) {
          return below(first, first_row, row + i * kWarpThreads);
        };
        if (Records::are_absent(weights_)) {
#pragma unroll
          for (int i = 0; i < kRowsEach * kWords; ++i)
            words[i / kWords][i % kWords] = Records::kDefaultWord;
        } else {
          load(start_of, rows - row, row_bytes_ - round * kBlockBytes, words);
        }
#pragma unroll
        for (int k_block = 0; k_block < kBlocksPerRound; ++k_block) {
          auto* const out = own_scales(scales_at(k_block)) + row;
#pragma unroll
          for (int i = 0; i < kRowsEach; ++i) {
            StagedRecords<Decoder, Geometry::kBlockK> scales;
#pragma unroll
            for (int j = 0; j < scales.kCount; ++j)
              scales.each[j] = stage(words[i], k_block * scales.kCount + j);
            stage.part_of(out[i * kWarpThreads]) = scales;
          }
        }
      }
      stage.revise(Geometry::kSubtileColumns / kWarpThreads * kBlocksPerRound,
                   [&](uint32_t i, auto revise) {
                     const int row = i / kBlocksPerRound * kWarpThreads;
                     if (row >= rows) return;
                     revise(own_scales(scales_at(i % kBlocksPerRound))[row].each[0], tile.group,
                            stored_b_row<Product>(parameters_, weights_.data.rows - rows + row),
                            round + i % kBlocksPerRound);
                   });
      prefetch(tile, round + kBlocksAhead);
      first += kWords * word_step_;
    };
  }

 private:
  __device__ auto* own_scales(typename Operands::Scales& scales) const {
    return scales.b[n_subtile_] + Operands::Scales::index_in_b(ptx::laneid());
  }

  [[nodiscard]] __device__ const uint8_t* record_at(int group, int row, int byte) const {
    return Records::at(weights_, group, stored_b_row<Product>(parameters_, row), byte);
  }

  // The record that is a multiple of 32 rows below one in row `row`. Interleaved rows are not
  // evenly spaced in the swizzled layout.
  [[nodiscard]] __device__ const uint8_t* below(const uint8_t* record, int row, int rows) const {
    if (!Product::kInterleavesB || !Records::are_swizzled(weights_))
      return record + rows / kWarpThreads * row_step_;
    return record + (record_at(0, row + rows, 0) - record_at(0, row, 0));
  }

  [[nodiscard]] __device__ int64_t step_to(int row, int byte) const {
    return record_at(0, row, byte) - record_at(0, 0, 0);
  }

  // Asks the L2 for a round's scales. Lanes differ in their word, to cover a swizzle's lines too.
  __device__ __forceinline__ void prefetch(const Tile& tile, int round) const {
    if (Records::are_absent(weights_)) return;
    const int lane = ptx::laneid();
    const int row = tile.column + n_subtile_ * Geometry::kSubtileColumns + lane;
    const int byte = round * kBlockBytes + lane % kWords * Records::kWord;
    const int rows =
        byte < row_bytes_ && n_subtile_ < tile.n_subtiles ? weights_.data.rows - row : 0;
    const uint8_t* const first = record_at(tile.group, row, byte);
#pragma unroll
    for (int i = 0; i < Geometry::kSubtileColumns; i += kWarpThreads) {
      if (i < rows) ptx::prefetch_to_l2(below(first, row, i));
    }
  }

  // `rows` and `bytes` say how far the matrix goes on from `start_of(0)`. What lies past it stays
  // zero.
  template <int kBytes = min(sizeof(uint4), sizeof(Words) / kRowsEach)>
  __device__ __forceinline__ void load(auto start_of, int rows, int bytes, Words& words) const {
    if constexpr (kBytes > Records::kSize) {
      if (piece_bytes_ < kBytes) return load<kBytes / 2>(start_of, rows, bytes, words);
    }
    constexpr int kStride = ceil_div(kBytes, Records::kWord);
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      const int inside = row * kWarpThreads < rows ? bytes : 0;
      const uint8_t* word = start_of(row);
#pragma unroll
      for (int i = 0; i < kWords; i += kStride, word += kStride * word_step_) {
        ptx::keep_in_register(word);  // or each offset would take a register
#pragma unroll
        for (int byte = 0; byte < Records::kWord; byte += kBytes) {
          if (i * Records::kWord + byte >= inside) continue;
          uint32_t piece[kStride];
          const uint8_t* const source =
              word + (kBytes > Records::kSize ? byte : byte * Records::step(weights_));
          if constexpr (kBytes == Records::kSize && Records::kMayBeWide) {
            piece[0] = Records::load(weights_, source);
          } else {
            ptx::ld_global_l2_128b<kBytes>(source, piece);
          }
#pragma unroll
          for (int j = 0; j < kStride; ++j) words[row][i + j] |= piece[j] << 8 * byte;
        }
      }
    }
  }

  const GemmParameters& parameters_;
  const QuantizedView& weights_;
  int n_subtile_;
  int row_bytes_;
  int piece_bytes_;
  int64_t row_step_ = step_to(kWarpThreads, 0);
  int64_t word_step_ = step_to(0, Records::kWord);
};

// Registers are too scarce to keep a loader for each part, so each round makes them anew.
template <class Operands, class Product>
class ScaleAndZeroPointLoader {
  template <Part kPart>
  using Loader = RecordLoader<Operands, Product, kPart>;

 public:
  __device__ ScaleAndZeroPointLoader(const MixedInputParameters& parameters, int n_subtile)
      : parameters_(parameters), n_subtile_(n_subtile) {}

  __device__ __forceinline__ void prefetch_start(const Tile& tile) const {
    Loader<Part::kScales>(parameters_, n_subtile_).prefetch_start(tile);
    Loader<Part::kZeroPoints>(parameters_, n_subtile_).prefetch_start(tile);
  }

  __device__ __forceinline__ auto rounds_of(const Tile& tile) const {
    return [this, &tile](int round, auto scales_at) {
      Loader<Part::kScales>(parameters_, n_subtile_).rounds_of(tile, round)(round, scales_at);
      Loader<Part::kZeroPoints>(parameters_, n_subtile_).rounds_of(tile, round)(round, scales_at);
    };
  }

 private:
  const MixedInputParameters& parameters_;
  int n_subtile_;
};

}  // namespace ragtile::gpu::sm90
