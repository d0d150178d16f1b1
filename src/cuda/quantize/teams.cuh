// Which threads hold a block, and how they load it from a row-major or a column-major input.
#pragma once

#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"

namespace ragtile::gpu {

constexpr int kQuantizedVectorLength = 16;

// A team holds kBlocks blocks, one below the other. Each member holds neighbouring rows of them.
template <class Format, int kBlocks>
struct BlockTeam {
  static constexpr int kVectorsAcross = Format::kBlockColumns / kQuantizedVectorLength;
  static constexpr int kSize = min(kVectorsAcross * Format::kBlockRows, kPatchThreads);
  static constexpr int kVectorsEach = kVectorsAcross * Format::kBlockRows / kSize;  // in a block
  static constexpr int kBlocksDown = kBlocks;
  static constexpr int kRowsEach = kBlocksDown * kVectorsEach;

  template <class Input>
  using Rows = Vector<Input, kQuantizedVectorLength>[kRowsEach];

  static __device__ uint32_t block_row(const ThreadCoordinate& thread, int block) {
    return thread.patch_row * kBlocksDown + block;
  }

  static __device__ Coordinate coordinate(const ThreadCoordinate& thread, int row) {
    const uint32_t first_row =
        block_row(thread, 0) * Format::kBlockRows + thread.member / kVectorsAcross * kVectorsEach;
    return {thread.matrix, (thread.has_patch ? first_row : kNoRow) + row,
            thread.patch_column * Format::kBlockColumns +
                thread.member % kVectorsAcross * kQuantizedVectorLength};
  }
};

template <class Format, int kBlocks, class Team = BlockTeam<Format, kBlocks>>
class RowMajorTeam : public Team {
 public:
  explicit RowMajorTeam(const View& scales)
      : grid_(scales.matrices, ceil_div(scales.rows, Team::kBlocksDown), scales.columns) {}

  [[nodiscard]] LaunchShape shape() const { return grid_.shape(); }
  [[nodiscard]] __device__ ThreadCoordinate thread() const { return grid_.thread(); }

  template <class Input>
  static __device__ __forceinline__ void prefetch(const View& x, const ThreadCoordinate& thread) {
#pragma unroll
    for (int row = 0; row < Team::kRowsEach; ++row) {
      Vector<Input, kQuantizedVectorLength>::prefetch(x, Team::coordinate(thread, row));
    }
  }

  template <class Input>
  static __device__ __forceinline__ void load(const View& x, const ThreadCoordinate& thread,
                                              typename Team::template Rows<Input>& rows) {
#pragma unroll
    for (int row = 0; row < Team::kRowsEach; ++row) {
      rows[row].load(x, Team::coordinate(thread, row));
    }
  }

 private:
  PatchGrid<Team::kSize> grid_;
};

// A thread loads four rows of each of its columns, and transposes them in its registers. A warp
// holds 16 rows by 128 columns, so it reads and writes whole sectors.
template <class Format, class Team = BlockTeam<Format, Format::kBlockRows == 1 ? 4 : 1>>
class ColumnMajorTeam : public Team {
  static constexpr int kTeamsAcross = 128 / Format::kBlockColumns;

 public:
  // The patches are numbered down the columns, in the order of the input.
  explicit ColumnMajorTeam(const View& scales)
      : grid_(scales.matrices, ceil_div(scales.columns, kTeamsAcross),
              ceil_div(scales.rows, Team::kBlocksDown)),
        block_columns_(scales.columns) {}

  [[nodiscard]] LaunchShape shape() const { return grid_.shape(); }

  [[nodiscard]] __device__ ThreadCoordinate thread() const {
    const ThreadCoordinate transposed = grid_.thread();
    const uint32_t column = transposed.patch_row * kTeamsAcross + transposed.member / Team::kSize;
    return {transposed.matrix, transposed.patch_column, column, transposed.member % Team::kSize,
            transposed.has_patch && column < block_columns_};
  }

  // The threads that share a cache line each ask for another of their columns.
  template <class Input>
  static __device__ __forceinline__ void prefetch(const View& x, const ThreadCoordinate& thread) {
    if (!thread.has_patch) return;
    const Coordinate first = Team::coordinate(thread, 0);
    const uint32_t column = first.column + first.row / Team::kRowsEach % kQuantizedVectorLength;
    Vector<Input, Team::kRowsEach>::prefetch(x.transposed(), {first.matrix, column, first.row});
  }

  template <class Input>
  static __device__ __forceinline__ void load(const View& x, const ThreadCoordinate& thread,
                                              typename Team::template Rows<Input>& rows) {
    if (!thread.has_patch) return;
    const Coordinate first = Team::coordinate(thread, 0);
    View matrix = x.transposed().with_dense_rows();
    matrix.data = matrix.at<Input>(first.matrix, 0, 0);
    VectorStack<Input, Team::kRowsEach, kQuantizedVectorLength> columns;
    columns.load(matrix, {0, first.column, first.row});
    columns.transpose(rows);
  }

 private:
  PatchGrid<Team::kSize * kTeamsAcross> grid_;
  uint32_t block_columns_;
};

}  // namespace ragtile::gpu
