// The streaming kernel's division of work, on the host.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "schedule/sm90_streaming.hpp"

namespace ragtile::gpu::sm90::streaming {
namespace {

TEST(StreamingSchedule, GivesEachTileToOneBlock) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const uint32_t chunks = random() % 40;
    const uint32_t across = 1 + random() % 30;
    const uint32_t blocks = 1 + random() % 400;
    std::vector<int> visits(size_t{chunks} * across);
    for (uint32_t block = 0; block < blocks; ++block) {
      const TileRange range = TileRange::of_block(chunks * across, block, blocks);
      ASSERT_LE(range.end - range.begin, ceil_div(chunks * across, blocks));
      if (range.begin == range.end) continue;
      range.for_each_chunk(across, [&](uint32_t chunk, uint32_t begin, uint32_t end) {
        ASSERT_LE(end, across * kTileColumns);
        for (; begin < end; begin += kTileColumns)
          ++visits.at(chunk * across + begin / kTileColumns);
      });
    }
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
  }
}

TEST(StreamingSchedule, LaunchesNoMoreBlocksThanMaxSms) {
  StreamingGemm problem{.weights = {.data = {.rows = 4096}},
                        .out = {.rows = 16},
                        .ids = {.view = {.dtype = RAGTILE_DTYPE_INT32}, .experts = 8}};
  EXPECT_EQ(count_blocks<Short>(problem, nullptr, 8, 100).all, 200);
  problem.max_sms = 3;
  EXPECT_EQ(count_blocks<Short>(problem, nullptr, 8, 3).all, 3);
}

TEST(Interleaving, TakesGateAndUpRowsInTurn) {
  const auto stored_rows = [](Interleaving interleaving) {
    std::vector<uint32_t> rows(6);
    for (uint32_t row = 0; row < rows.size(); ++row) rows[row] = interleaving.stored_row(row);
    return rows;
  };
  EXPECT_EQ(stored_rows({3}), (std::vector<uint32_t>{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(stored_rows({}), (std::vector<uint32_t>{0, 1, 2, 3, 4, 5}));
}

}  // namespace
}  // namespace ragtile::gpu::sm90::streaming
