// Moves pieces of rows between strided views and dense buffers, where loops can vectorize.
#pragma once

#include <algorithm>

#include "core/view.hpp"

namespace ragtile::cpu {

struct Coordinate {
  int32_t matrix;
  int32_t row;
  int32_t column;
};

inline int count_inside(const View& view, Coordinate place, int count) {
  return place.row < view.rows ? std::clamp(view.columns - place.column, 0, count) : 0;
}

// Calls `visit(i, element)` for those of `count` elements that lie in the view; returns how many.
template <class Element, class Visitor>
int visit_row(const View& view, Coordinate place, int count, Visitor visit) {
  const int inside = count_inside(view, place, count);
  if (inside == 0) return 0;
  auto* const elements = view.at<Element>(place.matrix, place.row, place.column);
  const int64_t stride = view.column_stride;
  if (stride == 1) {
#pragma omp simd
    for (int i = 0; i < inside; ++i) visit(i, elements[i]);
  } else {
    for (int i = 0; i < inside; ++i) visit(i, elements[i * stride]);
  }
  return inside;
}

// What lies past the view's edges reads as zero.
template <class Number>
void read_floats(const View& view, Coordinate place, int count, float* values) {
  const int inside = visit_row<Number>(
      view, place, count, [values](int i, const Number& number) { values[i] = number.value(); });
  std::fill(values + inside, values + count, 0.0F);
}

template <class Number>
void write_floats(const View& view, Coordinate place, int count, const float* values) {
  visit_row<Number>(view, place, count,
                    [values](int i, Number& number) { number = Number::from(values[i]); });
}

// The quantizers work on this many columns of a row at a time.
constexpr int kChunkColumns = 1024;

// Numbers the chunks of a stack of matrices.
struct Chunks {
  int32_t matrices;
  int32_t rows;
  int32_t across;
  int32_t width = kChunkColumns;

  [[nodiscard]] int64_t count() const { return int64_t{matrices} * rows * across; }
  [[nodiscard]] Coordinate operator[](int64_t index) const {
    const int64_t row = index / across;
    return {static_cast<int32_t>(row / rows), static_cast<int32_t>(row % rows),
            static_cast<int32_t>(index % across) * width};
  }
};

// A thread takes this many single-row chunks at a time, so that scheduling costs little.
constexpr int kChunksPerTurn = 64;

}  // namespace ragtile::cpu
