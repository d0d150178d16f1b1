// What the groups mean to a GEMM. The kernel takes one of these types and is otherwise the same.
#pragma once

#include "plan/problems.hpp"
#include "plan/tile.hpp"

namespace ragtile::plan {

// The stretch of both operands' columns that a group sums over.
struct Depth {
  int32_t first_column;
  int32_t first_slice;
  int32_t slices;
  int32_t columns = 0;  // given only where other groups' columns follow
};

// The forward product and the input gradient: a group is some rows of `a` and of the output.
// The others say where they differ from this one.
struct RaggedRows {
  static constexpr bool kRaggedDepth = false;
  static constexpr bool kPanelsStandAlone = true;  // so that half a tile is a tile too

  RAGTILE_SHARED explicit RaggedRows(const GemmProblem& problem) : slices_(problem.slices()) {}
  [[nodiscard]] RAGTILE_SHARED Depth depth(int32_t) const { return {0, 0, slices_}; }

  static RAGTILE_SHARED const Groups& output_rows(const GemmProblem& problem) {
    return problem.groups;
  }
  static RAGTILE_SHARED Share share(const Tile& tile, int consumer) {
    return share_of(tile, consumer);
  }
  static RAGTILE_SHARED int32_t b_matrix(int32_t group) { return group; }
  static RAGTILE_SHARED int32_t b_row(const GemmProblem&, const Tile& tile, int panel, int width) {
    return tile.column + panel * width;
  }
  static RAGTILE_SHARED int32_t out_matrix(int32_t) { return 0; }

 protected:
  RAGTILE_SHARED explicit RaggedRows(int32_t slices) : slices_(slices) {}

 private:
  int32_t slices_;
};

// The first GEMM of an expert: a tile's panels are some gate rows and their up rows.
struct Gated : RaggedRows {
  static constexpr bool kPanelsStandAlone = false;

  using RaggedRows::RaggedRows;

  static RAGTILE_SHARED Share share(const Tile& tile, int consumer) {
    return {consumer, 0, tile.rows > consumer * kSlabRows ? tile.panels : 0};
  }
  static RAGTILE_SHARED int32_t b_row(const GemmProblem& problem, const Tile& tile, int panel,
                                      int) {
    return tile.column / kPanels + panel * problem.out.columns;
  }
};

// BF16 rows by microscaled weights.
template <class Format>
struct Decoded : RaggedRows {
  RAGTILE_SHARED explicit Decoded(const GemmProblem& problem)
      : RaggedRows(ceil_div(problem.a.columns, Decoding<Format>::kSliceDepth)) {}
};

// The weight gradient: a group is some columns of two transposed copies, and one whole matrix of
// the output.
struct RaggedDepth : RaggedRows {
  static constexpr bool kRaggedDepth = true;

  static RAGTILE_SHARED Matrices output_rows(const GemmProblem& problem) {
    return {problem.out.matrices, problem.out.rows};
  }
  RAGTILE_SHARED explicit RaggedDepth(const GemmProblem& problem)
      : RaggedRows(problem), groups_(problem.groups) {}
  [[nodiscard]] RAGTILE_SHARED Depth depth(int32_t group) const {
    const RowRange rows = groups_.rows(group);
    return {static_cast<int32_t>(first_column(group, rows.begin)),
            static_cast<int32_t>(first_slice(group, rows.begin)),
            ceil_div(rows.size(), kSliceDepth), rows.size()};
  }
  static RAGTILE_SHARED int32_t b_matrix(int32_t) { return 0; }
  static RAGTILE_SHARED int32_t out_matrix(int32_t group) { return group; }

 private:
  const Groups& groups_;
};

}  // namespace ragtile::plan
