// Follows the kernel's own schedule, shares and store plans on the host, and records what they
// write.
#include "plan/schedule.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

#include "plan/kernel_choice.hpp"

namespace ragtile::plan {
namespace {

struct SerialScan {
  template <class RowTilesOf>
  Skipped operator()(RowTilesOf row_tiles_of, uint32_t limit) const {
    Skipped skipped{};
    while (skipped.groups < kGroupsPerScan &&
           skipped.row_tiles + row_tiles_of(skipped.groups) <= limit) {
      skipped.row_tiles += row_tiles_of(skipped.groups++);
    }
    return skipped;
  }
};

// Which group wrote each row of each panel.
template <class Tiling>
class Output {
  static constexpr int kPanelColumns = Tiling::kPanelColumns;

 public:
  Output(const Groups& groups, int columns, ragtile_dtype dtype)
      : groups_(groups),
        view_{nullptr, dtype, 1, groups.total_rows, columns, 0, columns, 1},
        panels_(ceil_div(columns, kPanelColumns)),
        writers_(int64_t{groups.total_rows} * panels_, kNobody) {}

  void compute(const Tile& tile) {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Share share = share_of(tile, consumer);
      if (share.panels == 0) continue;
      const int slab_rows = tile.rows_from(share.slab * kSlabRows, kSlabRows);
      const int entry = LoadPool::shortest_covering(slab_rows);
      ASSERT_LT(entry, LoadPool::kSize);
      ASSERT_GE(LoadPool::height(entry), slab_rows);
      for (int panel = 0; panel < share.panels; ++panel) {
        for (int warp = 0; warp < kWarpsPerConsumer; ++warp) {
          store(destination_of<Tiling>(tile, share, warp).moved_right(panel * kPanelColumns));
        }
      }
    }
  }

  void expect_exactly_the_live_rows() const {
    std::vector<int> owners(groups_.total_rows, kNobody);
    for (int group = 0; group < groups_.count; ++group) {
      std::fill_n(owners.begin() + groups_.rows(group).begin, groups_.rows(group).size(), group);
    }
    for (int row = 0; row < groups_.total_rows; ++row) {
      const bool spare = row >= groups_.first_spare_candidate() && groups_.is_spare(row);
      ASSERT_EQ(spare, owners[row] == kNobody) << "row " << row;
      for (int panel = 0; panel < panels_; ++panel) {
        ASSERT_EQ(writers_[int64_t{row} * panels_ + panel], owners[row]) << "row " << row;
      }
    }
  }

 private:
  static constexpr int kNobody = -1;

  void store(const Destination& to) {
    if (to.rows == 0) return;
    ASSERT_LT(to.column, view_.columns);
    const auto [entry, second_row] = plan_store(to.rows);
    ASSERT_LT(entry, StorePool::kSize);
    std::vector<bool> covered(to.rows);
    for (const int first : {0, second_row}) {
      const int64_t address = (int64_t{to.row + first} * view_.columns + to.column);
      ASSERT_TRUE(!can_store_by_pool(view_, kPanelColumns) ||
                  address * size_of(view_.dtype) % 16 == 0);
      ASSERT_EQ(first * kSharedRowBytes % 128, 0);
      ASSERT_LE(first + StorePool::height(entry), to.rows);
      std::fill_n(covered.begin() + first, StorePool::height(entry), true);
    }
    for (int row = 0; row < to.rows; ++row) {
      int& writer = writers_.at(int64_t{to.row + row} * panels_ + to.column / kPanelColumns);
      ASSERT_EQ(writer, kNobody) << "two warps write row " << to.row + row;
      if (covered[row]) writer = to.group;
    }
  }

  const Groups& groups_;
  View view_;
  int panels_;
  std::vector<int> writers_;
};

uint32_t total_row_tiles(const Groups& groups) {
  uint32_t total = 0;
  for (int group = 0; group < groups.count; ++group) total += row_tiles(groups, group);
  return total;
}

// Any worker may be the one to draw the next ticket.
template <class Tiling>
void run_workers(const Groups& groups, int columns, uint32_t workers, std::mt19937& random) {
  ASSERT_LE(total_row_tiles(groups), most_tiles<Tiling>(groups, 1));
  Output<Tiling> output(groups, columns,
                        random() % 2 ? RAGTILE_DTYPE_BFLOAT16 : RAGTILE_DTYPE_FLOAT32);
  std::vector schedules(workers,
                        Schedule<Tiling>(groups, total_row_tiles(groups), columns, workers));
  for (uint32_t ticket = 0; ticket < schedules[0].tickets(); ++ticket) {
    Schedule<Tiling>& schedule = schedules[ticket < workers ? ticket : random() % workers];
    const Tile first = schedule.tile(ticket, 0, SerialScan{});
    if (first.panels == 0) continue;
    for (int block = 0; block < Tiling::kBlocks; ++block) {
      const Tile tile = schedule.tile(ticket, block, SerialScan{});
      // Blocks that disagreed here would wait for bytes that never come.
      ASSERT_EQ(tile.shares_weights, first.shares_weights);
      ASSERT_TRUE(!tile.shares_weights ||
                  (tile.group == first.group && tile.column == first.column &&
                   tile.panels == first.panels));
      ASSERT_NO_FATAL_FAILURE(output.compute(tile));
    }
  }
  output.expect_exactly_the_live_rows();
}

void check(const Groups& groups, int columns, std::mt19937& random) {
  const uint32_t workers = 1 + random() % 132;
  SCOPED_TRACE(testing::Message() << columns << " columns, " << workers << " workers");
  run_workers<Narrow>(groups, columns, workers, random);
  run_workers<Wide>(groups, columns, workers, random);
  run_workers<Paired>(groups, columns, workers, random);
}

void check_sizes(std::vector<int32_t> sizes, int spare, int columns, std::mt19937& random) {
  SCOPED_TRACE(testing::PrintToString(sizes));
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  const int rows = (sizes.empty() ? 0 : sizes.back()) + spare;
  check({Groups::Kind::kEnds, static_cast<int>(sizes.size()), rows, 0, sizes.data()}, columns,
        random);
}

TEST(Schedule, CoversEverySizeAtEveryStart) {
  std::mt19937 random(1);
  for (int size = 0; size <= 300; ++size) {
    for (int start = 0; start < 4; ++start) check_sizes({start, size, 5}, 3, 520, random);
  }
}

TEST(Schedule, CoversRandomGroups) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 400; ++trial) {
    const bool many = trial % 2 == 0;
    std::vector<int32_t> sizes(random() % (many ? 200 : 6));
    for (int32_t& size : sizes) size = random() % 3 == 0 ? 0 : random() % (many ? 270 : 5000);
    check_sizes(sizes, static_cast<int>(random() % 200), static_cast<int>(1 + random() % 1700),
                random);
  }
}

TEST(Schedule, CoversMaskedGroups) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const auto capacity = static_cast<int>(1 + random() % 600);
    std::vector<int32_t> counts(random() % 40);
    for (int32_t& count : counts) count = static_cast<int32_t>(random() % (capacity + 1));
    const auto groups = static_cast<int>(counts.size());
    check({Groups::Kind::kCounts, groups, groups * capacity, capacity, counts.data()},
          static_cast<int>(1 + random() % 900), random);
  }
}

TEST(Schedule, ReachesTheLastRowOfTheLargestProblem) {
  const Groups groups{.total_rows = RAGTILE_MAX_ROWS};
  Schedule<Paired> schedule(groups, total_row_tiles(groups), 1, 1);
  const Tile last = schedule.tile(schedule.tickets() - 2, 1, SerialScan{});
  EXPECT_EQ(int64_t{last.row} + last.rows, RAGTILE_MAX_ROWS);
}

}  // namespace
}  // namespace ragtile::plan
