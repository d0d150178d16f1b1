// How a StreamingGemm is divided. A chunk is up to a few slots of one expert, and a tile is one
// chunk by 64 rows of that expert's weights. Tiles are numbered chunk by chunk.
#pragma once

#include "ops/streaming_gemm.hpp"

namespace ragtile::gpu::streaming {

constexpr int kTileColumns = 64;

RAGTILE_HOST_DEVICE uint32_t tiles_per_chunk(const StreamingGemm& problem) {
  return ceil_div(static_cast<uint32_t>(problem.weights.data.rows), kTileColumns);
}

// The most tiles that any routing can give.
template <class Geometry>
int64_t most_tiles(const StreamingGemm& problem) {
  const Groups groups{.count = problem.is_dense() ? 1 : problem.ids.experts,
                      .total_rows = problem.out.rows};
  return groups.most_row_tiles(Geometry::kRows) * tiles_per_chunk(problem);
}

// Whether few experts need a second chunk. Some get more than twice their share of the rows.
inline bool suits_chunks_of(int32_t rows, const StreamingGemm& problem) {
  return problem.out.rows <= (problem.is_dense() ? rows : rows / 2 * problem.ids.experts);
}

struct TileRange {
  uint32_t begin;
  uint32_t end;

  // Each block takes consecutive tiles, so that it seldom changes its chunk. The last blocks, which
  // start last, take the fewest.
  static RAGTILE_HOST_DEVICE TileRange of_block(uint32_t tiles, uint32_t block, uint32_t blocks) {
    const uint32_t each = tiles / blocks;
    const uint32_t longer = tiles % blocks;
    const uint32_t begin = block * each + min(block, longer);
    return {begin, begin + each + (block < longer ? 1 : 0)};
  }

  // Calls `visit(chunk, begin, end)` with the columns that the range has of each of its chunks. It
  // must not be empty.
  template <class Visitor>
  RAGTILE_HOST_DEVICE void for_each_chunk(uint32_t tiles_per_chunk, Visitor visit) const {
    uint32_t skipped = begin % tiles_per_chunk;
    for (uint32_t chunk = begin / tiles_per_chunk; chunk * tiles_per_chunk < end; ++chunk) {
      visit(chunk, skipped * kTileColumns,
            min(end - chunk * tiles_per_chunk, tiles_per_chunk) * kTileColumns);
      skipped = 0;
    }
  }
};

}  // namespace ragtile::gpu::streaming
