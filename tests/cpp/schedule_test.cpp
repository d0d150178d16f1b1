// Follows the kernels' own tile order, division of work and store plans on the host, and records
// what they read and write.
#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

#include "schedule/products.hpp"
#include "schedule/sm90.hpp"

namespace ragtile::gpu::sm90 {
namespace {

// No kernel has this one. It shows that nothing in the schedule assumes Hopper's sizes.
using SmallTiles = TileGeometry<32, 16, 1>;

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

// Which group wrote each row of each n subtile of the output.
template <class Geometry, GemmProduct Product>
class Output {
  static constexpr int kColumns = Geometry::kSubtileColumns;
  static constexpr bool kGated = std::is_same_v<Product, Gated>;
  using Stores = DescriptorPool<1, Geometry::kWarpRows>;

 public:
  explicit Output(const GemmProblem& problem)
      : problem_(problem),
        across_(ceil_div(problem.out.columns, kColumns)),
        writers_(int64_t{problem.out.matrices} * problem.out.rows * across_, kNobody) {}

  void compute(const Tile& tile) {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const WarpgroupWork work = Product::template work<Geometry>(tile, consumer);
      if (work.n_subtiles == 0) continue;
      expect_rows_loaded(
          tile.rows_from(work.m_subtile * Geometry::kSubtileRows, Geometry::kSubtileRows));
      for (int warp = 0; warp < kWarpsPerConsumer; ++warp) {
        const Destination to = destination_of<Geometry>(tile, work, warp);
        if constexpr (kGated) {
          store_gated(tile, work, Gated::in_output(to));
        } else {
          for (int i = 0; i < work.n_subtiles; ++i) {
            const Destination own = to.moved_right(i * kColumns);
            ASSERT_EQ(Product::b_row(problem_, tile, work.first_n_subtile + i, kColumns),
                      own.column);
            store(own);
          }
        }
      }
    }
  }

  void expect_exactly_the_live_rows() const {
    const auto& groups = Product::output_rows(problem_);
    std::vector<int> owners(writers_.size() / across_, kNobody);
    for (int group = 0; group < groups.count; ++group) {
      const RowRange rows = groups.rows(group);
      std::fill_n(owners.begin() + flat_row(group, rows.begin), rows.size(), group);
    }
    for (int row = 0; row < std::ssize(owners); ++row) {
      const bool spare = !Product::kKGrouped && row >= problem_.groups.first_spare_candidate() &&
                         problem_.groups.is_spare(row);
      ASSERT_EQ(spare, owners[row] == kNobody) << "row " << row;
      for (int n_subtile = 0; n_subtile < across_; ++n_subtile) {
        ASSERT_EQ(writers_[int64_t{row} * across_ + n_subtile], owners[row]) << "row " << row;
      }
    }
  }

 private:
  static constexpr int kNobody = -1;

  [[nodiscard]] int64_t flat_row(int group, int row) const {
    return int64_t{Product::out_matrix(group)} * problem_.out.rows + row;
  }

  static void expect_rows_loaded(int rows) {
    const int entry = LoadPool::shortest_covering(rows);
    ASSERT_LT(entry, LoadPool::kSize);
    ASSERT_GE(LoadPool::height(entry), rows);
  }

  // The warp must hold both the gate and the up rows of its columns.
  void store_gated(const Tile& tile, const WarpgroupWork& work, const Destination& to) {
    ASSERT_EQ(work.n_subtiles, kNSubtiles);
    ASSERT_EQ(Gated::b_row(problem_, tile, 0, kColumns), to.column);
    ASSERT_EQ(Gated::b_row(problem_, tile, 1, kColumns), to.column + problem_.b.rows / 2);
    store(to);
  }

  void store(const Destination& to) {
    if (to.rows == 0) return;
    const View& out = problem_.out;
    ASSERT_LT(to.column, out.columns);
    ASSERT_LE(to.row + to.rows, out.rows);
    const auto [entry, second_row] = plan_store<Stores>(to.rows);
    ASSERT_LT(entry, Stores::kSize);
    std::vector<bool> covered(to.rows);
    for (const int first : {0, second_row}) {
      const int64_t offset = flat_row(to.group, to.row + first) * out.columns + to.column;
      ASSERT_TRUE(!can_store_by_tma(out, kColumns) || offset * size_of(out.dtype) % 16 == 0);
      ASSERT_LE(first + Stores::height(entry), to.rows);
      std::fill_n(covered.begin() + first, Stores::height(entry), true);
    }
    for (int row = 0; row < to.rows; ++row) {
      int& writer = writers_.at(flat_row(to.group, to.row + row) * across_ + to.column / kColumns);
      ASSERT_EQ(writer, kNobody) << "two warps write row " << to.row + row;
      if (covered[row]) writer = to.group;
    }
  }

  const GemmProblem& problem_;
  int across_;
  std::vector<int> writers_;
};

template <class Geometry, class RowGroups>
uint32_t total_row_tiles(const RowGroups& groups) {
  uint32_t total = 0;
  for (int group = 0; group < groups.count; ++group) total += row_tiles<Geometry>(groups, group);
  return total;
}

// Any cluster may be the one to fetch the next work index.
template <class Geometry, class Product>
void run_clusters(const GemmProblem& problem, std::mt19937& random) {
  const uint32_t clusters = 1 + random() % 132;
  SCOPED_TRACE(testing::Message() << problem.b.rows << " columns, " << clusters << " clusters");
  const auto& groups = Product::output_rows(problem);
  const uint32_t total = total_row_tiles<Geometry>(groups);
  ASSERT_LE(total, most_tiles<Geometry>(groups, 1));
  Output<Geometry, Product> output(problem);
  std::vector orders(clusters,
                     tile_order_for<Geometry, Product>(groups, total, problem.b.rows, clusters));
  for (uint32_t work_index = 0; work_index < orders[0].work_count(); ++work_index) {
    auto& order = orders[work_index < clusters ? work_index : random() % clusters];
    const Tile first = order.tile(work_index, 0, SerialScan{});
    if (first.n_subtiles == 0) continue;
    for (int block = 0; block < Geometry::kClusterBlocks; ++block) {
      const Tile tile = order.tile(work_index, block, SerialScan{});
      // Blocks that disagreed here would wait for bytes that never come.
      ASSERT_EQ(tile.multicast, first.multicast);
      ASSERT_EQ(tile.group, first.group);
      ASSERT_TRUE(!tile.multicast ||
                  (tile.column == first.column && tile.n_subtiles == first.n_subtiles));
      ASSERT_NO_FATAL_FAILURE(output.compute(tile));
    }
  }
  output.expect_exactly_the_live_rows();
}

View output_of(int matrices, int rows, int columns, std::mt19937& random) {
  const auto dtype = random() % 2 ? RAGTILE_DTYPE_BFLOAT16 : RAGTILE_DTYPE_FLOAT32;
  return {nullptr, dtype, matrices, rows, columns, int64_t{rows} * columns, columns, 1};
}

void check_m_grouped(const Groups& groups, int columns, std::mt19937& random) {
  const GemmProblem plain{.b = {.rows = columns},
                          .out = output_of(1, groups.total_rows, columns, random),
                          .groups = groups};
  run_clusters<Narrow, MGrouped>(plain, random);
  run_clusters<Wide, MGrouped>(plain, random);
  run_clusters<Paired, MGrouped>(plain, random);
  run_clusters<SmallTiles, MGrouped>(plain, random);

  const int inner = round_up(columns, Wide::kSubtileColumns);
  const GemmProblem gated{.b = {.rows = 2 * inner},
                          .out = output_of(1, groups.total_rows, inner, random),
                          .groups = groups};
  run_clusters<Wide, Gated>(gated, random);
  run_clusters<Paired, Gated>(gated, random);
}

// Each group must sum over all of its rows, within columns and scales that are its alone.
void expect_disjoint_k_ranges(const GemmProblem& problem) {
  const Groups& groups = problem.groups;
  int64_t free_column = 0;
  int64_t free_k_block = 0;
  for (int group = 0; group < groups.count; ++group) {
    const KRange range = KGrouped(problem).k_range(group);
    ASSERT_EQ(range.columns, groups.rows(group).size());
    ASSERT_EQ(range.k_blocks, (range.columns + 127) / 128);
    ASSERT_EQ(range.first_column % kRowAlignment, 0);
    ASSERT_GE(range.first_column, free_column);
    ASSERT_GE(range.first_k_block, free_k_block);
    free_column = range.first_column + round_up(range.columns, kGroupAlignment);
    free_k_block = range.first_k_block + range.k_blocks;
  }
  ASSERT_LE(free_column, transposed_columns(groups.total_rows, groups.count));
  ASSERT_LE(free_k_block, transposed_k_blocks(groups.total_rows, groups.count));
}

void check_k_grouped(const Groups& groups, int columns, std::mt19937& random) {
  const auto rows = static_cast<int>(1 + random() % (groups.count < 10 ? 2500 : 300));
  const GemmProblem problem{.b = {.rows = columns},
                            .out = output_of(groups.count, rows, columns, random),
                            .groups = groups};
  run_clusters<Wide, KGrouped>(problem, random);
  run_clusters<Paired, KGrouped>(problem, random);
  expect_disjoint_k_ranges(problem);
}

void check_sizes(std::vector<int32_t> sizes, int spare, int columns, std::mt19937& random) {
  SCOPED_TRACE(testing::PrintToString(sizes));
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  const int rows = (sizes.empty() ? 0 : sizes.back()) + spare;
  const Groups groups{Groups::Kind::kEnds, static_cast<int>(sizes.size()), rows, 0, sizes.data()};
  check_m_grouped(groups, columns, random);
  check_k_grouped(groups, columns, random);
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
    check_m_grouped({Groups::Kind::kCounts, groups, groups * capacity, capacity, counts.data()},
                    static_cast<int>(1 + random() % 900), random);
  }
}

TEST(Schedule, ReachesTheLastRowOfTheLargestProblem) {
  const Groups groups{.total_rows = RAGTILE_MAX_ROWS};
  TileOrder<Paired> order(groups, total_row_tiles<Paired>(groups), 1, 1);
  const Tile last = order.tile(order.work_count() - 2, 1, SerialScan{});
  EXPECT_EQ(int64_t{last.row} + last.rows, RAGTILE_MAX_ROWS);
}

}  // namespace
}  // namespace ragtile::gpu::sm90
