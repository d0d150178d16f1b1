// The geometries of the portable kernels, and how the host chooses among them.
#pragma once

#include "schedule/streaming.hpp"
#include "schedule/tile_order.hpp"

namespace ragtile::gpu::sm80 {

// A block multiplies kRows rows by one n subtile at a time. Each of its kWarps consumer warps takes
// all those rows, and kWarpColumns of the columns. A stage holds kWeightRowBytes of each weight
// row, or one k block of FP8 rows.
template <int kRowCount, int kWarpCount, int kColumnsOfWarp, int kRowBytes, int kKilobytes,
          int kBlocks>
struct Geometry : TileGeometry<kRowCount / kMSubtiles, kWarpCount * kColumnsOfWarp, 1> {
  static constexpr int kRows = kRowCount;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kWarpColumns = kColumnsOfWarp;
  static constexpr int kWeightRowBytes = kRowBytes;
  static constexpr int kPipelineBytes = kKilobytes * 1024;  // unless three stages take more
  static constexpr int kBlocksPerSm = kBlocks;              // at most
};

using ShortStreaming = Geometry<8, 4, 16, 128, 56, 3>;
using DeepStreaming = Geometry<8, 4, 16, 256, 84, 2>;
using Streaming = Geometry<16, 4, 16, 128, 56, 3>;
static_assert(Streaming::kSubtileColumns == streaming::kTileColumns);

using Short = Geometry<32, 4, 32, 64, 76, 2>;
using Tall = Geometry<64, 4, 32, 64, 80, 2>;

// A deep stage costs the producers less for each byte, but a short K would leave much of the last
// one empty.
template <class Rows, class Launch>
void choose_streaming_geometry(const StreamingGemm& problem, Launch launch) {
  if (!streaming::suits_chunks_of(ShortStreaming::kRows, problem)) return launch(Streaming{});
  if constexpr (std::is_same_v<Rows, formats::BFloat16>) {
    if (problem.weights.data.columns >= 4 * DeepStreaming::kWeightRowBytes)
      return launch(DeepStreaming{});
  }
  launch(ShortStreaming{});
}

// Whether a dense product is quicker in the streaming kernel, where each chunk reads all the
// weights.
inline bool streaming_pays(const StreamingGemm& dense, int sms) {
  return dense.out.rows <= Streaming::kRows ||
         streaming::most_tiles<Streaming>(dense) <= int64_t{2} * sms;
}

// A tall tile decodes each weight less often. It needs groups that fill it, and enough tiles for
// all SMs. With FP8 rows, the partial products leave no registers for it.
template <class Rows, class Launch>
void choose_grouped_geometry(const Groups& groups, int32_t columns, int sms, Launch launch) {
  if constexpr (std::is_same_v<Rows, formats::BFloat16>) {
    const int64_t rows = groups.total_rows;
    if (rows >= int64_t{groups.count} * Short::kRows * 3 / 4 &&
        rows * columns >= int64_t{sms} * Tall::kRows * Tall::kSubtileColumns)
      return launch(Tall{});
  }
  launch(Short{});
}

}  // namespace ragtile::gpu::sm80
