// What the groups mean to a GEMM. A kernel takes one of these types and is otherwise the same.
#pragma once

#include <concepts>

#include "ops/gemm.hpp"
#include "ops/transposed.hpp"
#include "schedule/tile.hpp"

namespace ragtile {

// The range of both operands' columns that a group sums over.
struct KRange {
  int32_t first_column;
  int32_t first_k_block;
  int32_t k_blocks;
  int32_t columns = 0;  // given only where other groups' columns follow
};

template <class Product>
concept GemmProduct =
    requires(const Product product, const GemmProblem& problem, const Tile& tile, int index) {
      { Product::kKGrouped } -> std::convertible_to<bool>;
      // Whether one n subtile can be computed without the other.
      { Product::kSplitsTiles } -> std::convertible_to<bool>;
      // Whether the rows of `a` can be gathered, and whether those of `b` follow an Interleaving.
      { Product::kGathersA } -> std::convertible_to<bool>;
      { Product::kInterleavesB } -> std::convertible_to<bool>;
      Product(problem);
      { product.k_range(index) } -> std::same_as<KRange>;
      // The groups of the output's rows, from which the tiles are made.
      Product::output_rows(problem).rows(index);
      // The matrices of `b` and of the output that a group uses.
      { Product::b_matrix(index) } -> std::same_as<int32_t>;
      { Product::out_matrix(index) } -> std::same_as<int32_t>;
      // The first row of `b` for an n subtile of a given width.
      { Product::b_row(problem, tile, index, index) } -> std::same_as<int32_t>;
    };

// The forward product and the input gradient: a group is some rows of `a` and of the output.
// The other products override what differs from this one.
struct MGrouped {
  using Problem = MGroupedGemm;
  static constexpr bool kKGrouped = false;
  static constexpr bool kSplitsTiles = true;
  static constexpr bool kGathersA = false;
  static constexpr bool kInterleavesB = false;

  RAGTILE_HOST_DEVICE explicit MGrouped(const GemmProblem& problem)
      : k_blocks_(problem.k_blocks()) {}
  [[nodiscard]] RAGTILE_HOST_DEVICE KRange k_range(int32_t) const { return {0, 0, k_blocks_}; }

  static RAGTILE_HOST_DEVICE const Groups& output_rows(const GemmProblem& problem) {
    return problem.groups;
  }
  template <class Geometry>
  static RAGTILE_HOST_DEVICE WarpgroupWork work(const Tile& tile, int consumer) {
    return warpgroup_work<Geometry>(tile, consumer);
  }
  static RAGTILE_HOST_DEVICE int32_t b_matrix(int32_t group) { return group; }
  static RAGTILE_HOST_DEVICE int32_t b_row(const GemmProblem&, const Tile& tile, int n_subtile,
                                           int width) {
    return tile.column + n_subtile * width;
  }
  static RAGTILE_HOST_DEVICE int32_t out_matrix(int32_t) { return 0; }

 protected:
  RAGTILE_HOST_DEVICE explicit MGrouped(int32_t k_blocks) : k_blocks_(k_blocks) {}

 private:
  int32_t k_blocks_;
};

// The rows of `a` lie where their tokens do.
struct Gathering : MGrouped {
  static constexpr bool kGathersA = true;

  using MGrouped::MGrouped;
};

// The first GEMM of an expert: a tile's two n subtiles are some gate rows and their up rows.
struct Gated : Gathering {
  static constexpr bool kSplitsTiles = false;

  using Gathering::Gathering;

  template <class Geometry>
  static RAGTILE_HOST_DEVICE WarpgroupWork work(const Tile& tile, int consumer) {
    return {consumer, 0, tile.rows > consumer * Geometry::kSubtileRows ? tile.n_subtiles : 0};
  }
  static RAGTILE_HOST_DEVICE int32_t b_row(const GemmProblem& problem, const Tile& tile,
                                           int n_subtile, int) {
    return tile.column / kNSubtiles + n_subtile * problem.out.columns;
  }
  // The output is half as wide as `b` is tall.
  static RAGTILE_HOST_DEVICE Destination in_output(Destination to) {
    to.column /= kNSubtiles;
    return to;
  }
};

// The rows may have no scales, so the kernel's geometry sets the depth of a k block.
template <class Geometry>
struct MGroupedIn : MGrouped {
  RAGTILE_HOST_DEVICE explicit MGroupedIn(const GemmProblem& problem)
      : MGrouped(ceil_div(problem.a.columns, Geometry::kBlockK)) {}
};

// The first GEMM of an expert, where neighbouring columns of a tile are a gate and its up value.
template <class Geometry>
struct InterleavedGated : MGroupedIn<Geometry> {
  static constexpr bool kGathersA = true;
  static constexpr bool kInterleavesB = true;

  using MGroupedIn<Geometry>::MGroupedIn;
};

// The weight gradient: a group is some columns of two transposed copies, and one whole matrix of
// the output.
struct KGrouped : MGrouped {
  using Problem = GemmProblem;
  static constexpr bool kKGrouped = true;

  static RAGTILE_HOST_DEVICE Matrices output_rows(const GemmProblem& problem) {
    return {problem.out.matrices, problem.out.rows};
  }
  RAGTILE_HOST_DEVICE explicit KGrouped(const GemmProblem& problem)
      : MGrouped(problem), groups_(problem.groups) {}
  [[nodiscard]] RAGTILE_HOST_DEVICE KRange k_range(int32_t group) const {
    const RowRange rows = groups_.rows(group);
    return {static_cast<int32_t>(first_column(group, rows.begin)),
            static_cast<int32_t>(first_k_block(group, rows.begin)), ceil_div(rows.size(), kBlockK),
            rows.size()};
  }
  static RAGTILE_HOST_DEVICE int32_t b_matrix(int32_t) { return 0; }
  static RAGTILE_HOST_DEVICE int32_t out_matrix(int32_t group) { return group; }

 private:
  const Groups& groups_;
};

// Only an FP32 weight gradient can be added to what the output holds.
template <class Product, class Out>
constexpr bool kCanAccumulate = Product::kKGrouped && sizeof(Out) == sizeof(float);

}  // namespace ragtile
