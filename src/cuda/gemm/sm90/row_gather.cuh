// TMA cannot gather, so the producer warp copies scattered rows by cp.async.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"

namespace ragtile::gpu::sm90 {

// Where each of a tile's rows starts in `a`, in pieces of 16 bytes. Lives in shared memory.
struct RowOffsets {
  alignas(uint4) uint32_t pieces[kTileRows];
};

// Beside the consumers a warp issues only one instruction in five cycles, so a copy must take few.
// Hence rows are copied sixteen at a time, with the last row repeated, and K is whole pieces.
template <class Geometry>
class RowGather {
  static constexpr int kElementBytes = Geometry::kRowBoxes * kSharedRowBytes / Geometry::kBlockK;
  static constexpr int kBoxPieces = kSharedRowBytes / sizeof(uint4);
  static constexpr int kRowsAtOnce = kWarpThreads / kBoxPieces;
  static constexpr int kBatchRows = 4 * kRowsAtOnce;

 public:
  __device__ RowGather(const GemmParameters& parameters, RowOffsets& offsets, const Tile& tile)
      : a_(parameters.problem.a),
        offsets_(offsets),
        gathers_(parameters.row_tokens != nullptr),
        rows_(tile.n_subtiles > 0 ? tile.rows : 0) {
    if (!gathers_) return;
    const auto row_pieces = static_cast<uint32_t>(a_.row_stride * kElementBytes / sizeof(uint4));
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTileRows; first += kWarpThreads) {
      // The four rows that a lane copies of a batch lie side by side.
      const int place = first + ptx::lane();
      const int row =
          place / kBatchRows * kBatchRows + place % 4 * kRowsAtOnce + place % kBatchRows / 4;
      offsets.pieces[place] =
          parameters.row_tokens[tile.row + min(row, tile.rows - 1)] * row_pieces;
    }
    __syncwarp();
  }

  // If the launch gathers, each lane arrives at `full`.
  template <class Stage>
  __device__ __forceinline__ void issue(int k_block, Stage& stage, ptx::Mbarrier& full) const {
    if (!gathers_) return;
    const uint32_t lane = ptx::lane();
    const uint32_t own_row = lane / kBoxPieces;
    const uint32_t own_piece = lane % kBoxPieces;
    const int piece = k_block * Geometry::kRowBoxes * kBoxPieces + own_piece;
    const int pieces_left = a_.columns / int{sizeof(uint4) / kElementBytes} - piece;
    const uint4* source = static_cast<const uint4*>(a_.data) + piece;
    ptx::keep_in_register(source);
    uint32_t targets[2];  // the swizzle repeats after these
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      targets[i] =
          ptx::shared_address(stage.a) + ptx::swizzled(i * kRowsAtOnce + own_row, own_piece);
      ptx::keep_in_register(targets[i]);
    }
#pragma unroll
    for (int first = 0; first < kTileRows; first += kBatchRows) {
      if (first >= rows_) break;
      const uint4 loaded = reinterpret_cast<const uint4*>(offsets_.pieces + first)[own_row];
      const uint32_t offsets[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int box = 0; box < Geometry::kRowBoxes; ++box) {
          const uint32_t target =
              targets[i % 2] + (box * kTileRows + first + i / 2 * 8) * kSharedRowBytes;
          ptx::cp_async_if(true, target, source + offsets[i] + box * kBoxPieces,
                           pieces_left <= box * kBoxPieces);
        }
      }
    }
    full.cp_async_arrive();
  }

 private:
  const View& a_;
  const RowOffsets& offsets_;
  bool gathers_;
  int rows_;
};

// What stands in its place in a product that never gathers.
struct NoGather {
  __device__ NoGather(const GemmParameters&, RowOffsets&, const Tile&) {}
  __device__ void issue(int, auto&, ptx::Mbarrier&) const {}
};

}  // namespace ragtile::gpu::sm90
