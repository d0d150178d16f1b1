// The geometries of the portable kernels, and how the host chooses among them.
#pragma once

#include "schedule/streaming.hpp"
#include "schedule/tile_order.hpp"

namespace ragtile::gpu::sm80 {

// A block multiplies kRows rows by one n subtile at a time. Each warp takes all those rows, and
// kWarpColumns of the columns. A stage holds kWeightRowBytes of each weight row, or one k block of
// FP8 rows.
template <int kRowCount, int kWarpCount, int kColumnsOfWarp, int kRowBytes, int kKilobytes,
          int kBlocks>
struct Geometry : TileGeometry<kRowCount / kMSubtiles, kWarpCount * kColumnsOfWarp, 1> {
  static constexpr int kRows = kRowCount;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kWarpColumns = kColumnsOfWarp;
  static constexpr int kWeightRowBytes = kRowBytes;
  static constexpr int kPipelineBytes =
      kKilobytes * 1024;                        // at most, unless that is under three stages
  static constexpr int kBlocksPerSm = kBlocks;  // at most
};

using ShortStreaming = Geometry<8, 4, 16, 128, 44, 4>;
using Streaming = Geometry<16, 4, 16, 128, 56, 3>;
static_assert(Streaming::kSubtileColumns == streaming::kTileColumns);

using Short = Geometry<32, 4, 32, 64, 56, 3>;
using Medium = Geometry<64, 4, 32, 32, 56, 3>;
using Tall = Geometry<128, 8, 32, 32, 80, 1>;      // only for 4-bit weights and BF16 rows
using MediumFp8 = Geometry<64, 4, 32, 32, 76, 2>;  // partial products take more registers

template <class Launch>
void choose_streaming_geometry(const StreamingGemm& problem, Launch launch) {
  streaming::suits_chunks_of(ShortStreaming::kRows, problem) ? launch(ShortStreaming{})
                                                             : launch(Streaming{});
}

// Whether a dense product is quicker in the streaming kernel, where each chunk reads all the
// weights.
inline bool streaming_pays(const StreamingGemm& dense, int sms) {
  return dense.out.rows <= Streaming::kRows ||
         streaming::most_tiles<Streaming>(dense) <= int64_t{2} * sms;
}

// A taller tile decodes each weight less often. It needs groups that fill it, and enough tiles for
// all SMs.
template <class Rows, class Format, class Launch>
void choose_grouped_geometry(int64_t rows, int32_t groups, int32_t columns, int sms,
                             Launch launch) {
  const auto fills = [&]<class Geometry>(Geometry) {
    return rows >= int64_t{groups} * Geometry::kRows * 3 / 4 &&
           rows * columns >= int64_t{sms} * Geometry::kRows * Geometry::kSubtileColumns;
  };
  constexpr bool kHasPlainRows = std::is_same_v<Rows, formats::BFloat16>;
  if constexpr (kHasPlainRows && Format::Element::kPerByte == 2) {
    if (fills(Tall{})) return launch(Tall{});
  }
  using Middle = std::conditional_t<kHasPlainRows, Medium, MediumFp8>;
  fills(Middle{}) ? launch(Middle{}) : launch(Short{});
}

}  // namespace ragtile::gpu::sm80
