// How a StreamingGemm is divided. A chunk is up to a few slots of one expert, and a tile is one
// chunk by 64 rows of that expert's weights. Tiles are numbered chunk by chunk.
#pragma once

#include "ops/streaming_gemm.hpp"

namespace ragtile::gpu::sm90::streaming {

constexpr int kTileColumns = 64;

RAGTILE_HOST_DEVICE uint32_t tiles_per_chunk(const StreamingGemm& problem) {
  return ceil_div(static_cast<uint32_t>(problem.weights.data.rows), kTileColumns);
}

template <int kChunkRows, int kStageCount, int kBlocks>
struct Geometry {
  static constexpr int kRows = kChunkRows;
  static constexpr int kStages = kStageCount;
  static constexpr int kBlocksPerSm = kBlocks;  // at most

  // The most tiles that any routing can give.
  static int64_t most_tiles(const StreamingGemm& problem) {
    const Groups groups{.count = problem.weights.data.matrices, .total_rows = problem.out.rows};
    return groups.most_row_tiles(kRows) * tiles_per_chunk(problem);
  }
};

// Taller chunks and more stages take more shared memory, so fewer blocks share an SM.
using Short = Geometry<8, 4, 3>;
using Regular = Geometry<16, 4, 2>;
using Tall = Geometry<32, 4, 2>;
using Deep = Geometry<16, 8, 1>;

template <class Launch>
void choose_fp8_geometry(const StreamingGemm& problem, Launch launch) {
  problem.is_dense() ? launch(Deep{}) : launch(Regular{});
}

template <class Launch>
void choose_short_or_regular(const StreamingGemm& problem, Launch launch) {
  // Some experts get more than twice their share.
  const int32_t most_short =
      problem.is_dense() ? Short::kRows : Short::kRows / 2 * problem.ids.experts;
  problem.out.rows <= most_short ? launch(Short{}) : launch(Regular{});
}

template <class Launch>
void choose_mixed_input_geometry(const StreamingGemm& problem, Launch launch) {
  if (problem.is_dense() && problem.out.rows > Regular::kRows) return launch(Tall{});
  choose_short_or_regular(problem, launch);
}

// Whether a dense product is quicker here than in the grouped kernel. Each further chunk reads all
// the weights again, which pays only while all the tiles run at once.
inline bool pays_for(const StreamingGemm& dense, int sms) {
  if (dense.out.rows <= Regular::kRows) return true;
  const auto runs_at_once = [&]<class Geometry>(Geometry) {
    return Geometry::most_tiles(dense) <= Geometry::kBlocksPerSm * sms;
  };
  return dense.a_format == RAGTILE_FORMAT_BFLOAT16 ? runs_at_once(Tall{}) : runs_at_once(Deep{});
}

// The scales of a third block on an SM overflow its L1, so one is added only where it saves a round
// of tiles, or hides the epilogues of short ones.
template <class Geometry>
int block_count(const StreamingGemm& problem, int stages_per_tile, int sms) {
  const int64_t tiles = Geometry::most_tiles(problem);
  const bool packs = tiles <= Geometry::kBlocksPerSm * sms || stages_per_tile <= 2;
  const int blocks_per_sm = packs ? Geometry::kBlocksPerSm : min(Geometry::kBlocksPerSm, 2);
  // Nothing keeps two blocks on one SM, so a limit on SMs is a limit on blocks.
  return static_cast<int>(min<int64_t>(tiles, problem.max_sms > 0 ? sms : blocks_per_sm * sms));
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

}  // namespace ragtile::gpu::sm90::streaming
