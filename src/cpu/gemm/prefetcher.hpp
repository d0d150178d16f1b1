#pragma once

#include "cpu/gemm/block.hpp"
#include "cpu/rows.hpp"

namespace ragtile::cpu {

// Asks for the next strip's codes while this one's are used.
template <int kBytes, int kRows>
class Prefetcher {
 public:
  // `start` counts k blocks, of which `depth` are read. If those fill the rows, the order of memory
  // is the quickest.
  Prefetcher(const View& codes, Coordinate start, int depth)
      : next_(codes.at<uint8_t>(start.matrix, start.row + kRows, int64_t{start.column} * kBytes)),
        is_dense_(codes.row_stride <= depth * kBytes),
        stride_(is_dense_ ? kBytes : codes.row_stride) {}

  // Call it for each piece in turn.
  void fetch(size_t piece) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows / kPieces; ++row, next_ = opaque(next_ + stride_)) {
#pragma GCC unroll 4
      for (int line = 0; line < kBytes; line += kCacheLine) __builtin_prefetch(next_ + line);
    }
    if (piece < kPieces - 1) return;
    if (is_dense_) {
      // Or the requests above would wait for each new page's address.
      __builtin_prefetch(next_ + kPagesAhead * kPage, 0, 2);
    } else {
      next_ += kBytes - kRows * stride_;
    }
  }

 private:
  static constexpr int kPage = 4096;
  static constexpr int kPagesAhead = 4;

  const uint8_t* next_;
  bool is_dense_;
  int64_t stride_;
};

}  // namespace ragtile::cpu
