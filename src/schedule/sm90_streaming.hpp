// The geometries of Hopper's streaming kernel, and how the host chooses among them.
#pragma once

#include <concepts>

#include "schedule/streaming.hpp"

namespace ragtile::gpu::sm90::streaming {

using namespace gpu::streaming;

template <int kChunkRows, int kStageCount, int kBlocks>
struct Geometry {
  static constexpr int kRows = kChunkRows;
  static constexpr int kStages = kStageCount;
  static constexpr int kBlocksPerSm = kBlocks;  // at most
};

// Taller chunks and more stages take more shared memory, so fewer blocks share an SM.
using Short = Geometry<8, 4, 3>;
using Regular = Geometry<16, 4, 2>;
using Tall = Geometry<32, 4, 2>;
using Deep = Geometry<16, 8, 1>;

template <class Type>
constexpr bool kIsOnlyForDense = std::same_as<Type, Tall> || std::same_as<Type, Deep>;

// Two products in one kernel need more registers than Short has.
using WithShared = Regular;

// For FP8 and plain weights, whose stages are twice as large.
template <class Launch>
void choose_undecoded_geometry(const StreamingGemm& problem, Launch launch) {
  problem.is_dense() ? launch(Deep{}) : launch(Regular{});
}

template <class Launch>
void choose_short_or_regular(const StreamingGemm& problem, bool has_shared, Launch launch) {
  if (has_shared) return launch(WithShared{});
  suits_chunks_of(Short::kRows, problem) ? launch(Short{}) : launch(Regular{});
}

template <class Launch>
void choose_mixed_input_geometry(const StreamingGemm& problem, bool has_shared, Launch launch) {
  if (problem.is_dense() && problem.out.rows > Regular::kRows) return launch(Tall{});
  choose_short_or_regular(problem, has_shared, launch);
}

// Whether a dense product is quicker here than in the grouped kernel. Each further chunk reads all
// the weights again, which pays only while all the tiles run at once.
inline bool pays_for(const StreamingGemm& dense, int sms) {
  if (dense.out.rows <= Regular::kRows) return true;
  const auto runs_at_once = [&]<class Geometry>(Geometry) {
    return most_tiles<Geometry>(dense) <= Geometry::kBlocksPerSm * sms;
  };
  const bool decodes_to_bf16 =
      dense.a_format == RAGTILE_FORMAT_BFLOAT16 && dense.weights.format != RAGTILE_FORMAT_BFLOAT16;
  return decodes_to_bf16 ? runs_at_once(Tall{}) : runs_at_once(Deep{});
}

struct BlockCounts {
  int first;  // those of the first product
  int all;
};

// How many tiles an even routing gives.
inline float likely_tiles(const StreamingGemm& problem) {
  const auto experts = static_cast<float>(problem.ids.experts);
  const auto ids =
      problem.ids.map.present() ? static_cast<float>(problem.ids.map.columns) : experts;
  const float live = -experts * std::expm1(-static_cast<float>(problem.out.rows) / max(ids, 1.0F));
  return live * static_cast<float>(tiles_per_chunk(problem));
}

// The scales of a third block on an SM overflow its L1, so one is added only where it saves a round
// of tiles, or hides the epilogues of short ones. A shared expert gets blocks for its share of the
// bytes.
template <class Geometry>
BlockCounts count_blocks(const StreamingGemm& problem, const StreamingGemm* shared,
                         int stages_per_tile, int sms) {
  const int64_t first_tiles = most_tiles<Geometry>(problem);
  const int64_t shared_tiles = shared != nullptr ? most_tiles<Geometry>(*shared) : 0;
  const int64_t tiles = first_tiles + shared_tiles;
  const bool packs = tiles <= Geometry::kBlocksPerSm * sms || stages_per_tile <= 2;
  const int blocks_per_sm = packs ? Geometry::kBlocksPerSm : min(Geometry::kBlocksPerSm, 2);
  // Nothing keeps two blocks on one SM, so a limit on SMs is a limit on blocks.
  const int all =
      static_cast<int>(min<int64_t>(tiles, problem.max_sms > 0 ? sms : blocks_per_sm * sms));
  if (shared == nullptr || all == tiles)
    return {static_cast<int>(min<int64_t>(first_tiles, all)), all};
  const auto shared_work = static_cast<float>(shared_tiles * shared->weights.columns);
  const float routed_work = likely_tiles(problem) * static_cast<float>(problem.weights.columns);
  const auto share = static_cast<int64_t>(
      std::ceil(static_cast<float>(all) * shared_work / (shared_work + routed_work)));
  return {all - static_cast<int>(min(min(share, shared_tiles), int64_t{all} - 1)), all};
}

}  // namespace ragtile::gpu::sm90::streaming
