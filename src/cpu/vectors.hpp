// The CPU's vectors for the operations of ops/moe/row_ops.hpp.
#pragma once

#include "cpu/rows.hpp"
#include "ops/moe/row_ops.hpp"

namespace ragtile::cpu {

struct ExactMath {
  static float exp2(float x) { return exp2f(x); }
  static float reciprocal(float x) { return 1 / x; }
};

struct Vectors {
  using Math = ExactMath;
  static constexpr int kLength = 128;

  static void load(const View& view, int32_t row, int32_t column, float (&values)[kLength]) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      read_floats<Number>(view, {0, row, column}, kLength, values);
    });
  }

  template <int kRows, class Visitor>
  static void load_each(const View& view, const int32_t (&rows)[kRows], int32_t column,
                        Visitor visit) {
    for (int i = 0; i < kRows; ++i) {
      if (rows[i] == kNoExpert) continue;
      float values[kLength];
      load(view, rows[i], column, values);
      visit(i, values);
    }
  }

  static void copy_codes(const View& from, int32_t from_row, const View& to, int32_t to_row,
                         int32_t column) {
    std::copy_n(from.at<uint8_t>(0, from_row, column), min(from.columns - column, kLength),
                to.at<uint8_t>(0, to_row, column));
  }

  static void round_to_bfloat16(float (&values)[kLength]) {
    for (float& value : values) value = formats::BFloat16::from(value).value();
  }

  static void store(const View& view, int32_t row, int32_t column, const float (&values)[kLength]) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      write_floats<Number>(view, {0, row, column}, kLength, values);
    });
  }
};

}  // namespace ragtile::cpu
