// Keeps a weight's FP8 copies up to date on the device, after writes that the host did not see.
#pragma once

#include "formats/table.hpp"
#include "ops/both_ways.hpp"

namespace ragtile {

// Takes the fingerprint of each strip of rows, and quantizes the strip again if that has changed.
struct Refresh {
  // Enough for a large sample, and few enough that a GPU's thread block reads it in one round.
  static constexpr int kStripRows = 2048;
  static constexpr int kPieceLength = 16;  // in BF16, one sector of a GPU's memory

  struct Piece {
    uint32_t row;
    uint32_t column;
  };

  struct Strip {
    int32_t matrix;
    uint32_t first_row;
    uint32_t rows;
    uint32_t across;  // pieces in a row

    // A sample is the fewest pieces that touch every row and every column.
    [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t sampled_pieces() const { return max(rows, across); }

    // They lie on diagonals, each shifted against the last so that no stride of rows hides a
    // column.
    [[nodiscard]] RAGTILE_HOST_DEVICE Piece sampled_piece(uint32_t index) const {
      return {first_row + index % rows, (index + index / across) % across * kPieceLength};
    }
  };

  BothWaysProblem quantize;  // a stack, with no groups
  uint32_t* fingerprints;    // one for each strip
  ragtile_dtype rounding;    // the type that values are rounded to before they are quantized
  bool reads_all;            // and not a sample
  bool only_records;         // the copies have just been made

  [[nodiscard]] bool has_work() const { return quantize.has_work(); }

  [[nodiscard]] int32_t strips() const {
    return quantize.x.matrices * ceil_div(quantize.x.rows, kStripRows);
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Strip strip(int32_t index) const {
    const View& x = quantize.x;
    const int32_t first_row = index / x.matrices * kStripRows;
    return {index % x.matrices, static_cast<uint32_t>(first_row),
            min<uint32_t>(x.rows - first_row, kStripRows),
            static_cast<uint32_t>(ceil_div(x.columns, kPieceLength))};
  }

  // A fingerprint is the sum of these. Each is one to one in `bits`, so a change to a single
  // element always shows, and a greater change goes unseen once in 2^32.
  static RAGTILE_HOST_DEVICE uint32_t term(uint32_t bits, uint32_t row, uint32_t column) {
    uint32_t mixed = (bits ^ bits >> 16) + row * 0x9E37'79B1 + column * 0x7FEB'352D;
    mixed = (mixed ^ mixed >> 15) * 0x85EB'CA6B;
    mixed = (mixed ^ mixed >> 13) * 0xC2B2'AE35;
    return mixed ^ mixed >> 16;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE float rounded(float value) const {
    return visit_float(rounding, [&]<class Number>(Number) { return Number::from(value).value(); });
  }
};

}  // namespace ragtile
