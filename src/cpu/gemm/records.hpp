// Reads what a few weight rows store for each block, such as scales, a k block at a time.
#pragma once

#include <cstring>

#include "cpu/gemm/block.hpp"
#include "cpu/rows.hpp"

namespace ragtile::cpu {

// The records that lie side by side in every layout.
constexpr int kRecordsInWord = formats::Swizzle::kTileColumns;

// A k block has kBlocks records in each of kRows rows.
template <int kBlocks, int kRows>
class RecordReader {
 public:
  static constexpr int kWords = ceil_div(kBlocks, kRecordsInWord);

  RecordReader() = default;

  // `start` counts blocks. Only `rows` rows exist.
  RecordReader(const View& view, bool is_swizzled, Coordinate start, int rows) : rows_(rows) {
    const int size = size_of(view.dtype);
    const auto offset = [&](int row, int column) {
      return size * (is_swizzled ? formats::Swizzle::offset(row, column, view.columns)
                                 : row * view.row_stride + column * view.column_stride);
    };
    next_ =
        view.at<std::byte>(int64_t{start.matrix} * size, 0, 0) + offset(start.row, start.column);
    row_stride_ = offset(1, 0);
    block_stride_ = offset(0, 1);
    word_stride_ = offset(0, kInWord);
    is_dense_ = rows == kRows && (kBlocks == 1 || block_stride_ == size);
  }

  // Fills `Record to[kWords][kRows][kWidth]`, with zeros past the row's last `blocks`.
  template <class Record, int kWidth>
  void read(int blocks, void* to) {
    auto* records = static_cast<Record*>(to);
#pragma GCC unroll 2
    for (int word = 0; word < kWords; ++word, records += kRows * kWidth, next_ += word_stride_) {
      if (!is_dense_ || blocks < kBlocks) [[unlikely]] {
        read_each(min(blocks - word * kInWord, kInWord), sizeof(Record), kWidth, records);
        continue;
      }
      const std::byte* from = next_;
      const int64_t stride = row_stride_;
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row, from = opaque(from + stride))
        std::memcpy(&records[row * kWidth], from, kInWord * sizeof(Record));
    }
  }

  // Asks for the records of the rows after these, which take `bytes` in each.
  void prefetch_next_rows(int64_t bytes) const {
    if (row_stride_ > bytes) return;
    for (int64_t line = 0; line < kRows * row_stride_; line += kCacheLine)
      __builtin_prefetch(next_ + kRows * row_stride_ + line);
  }

 private:
  static constexpr int kInWord = min(kBlocks, kRecordsInWord);

  void read_each(int count, int size, int width, void* to) const {
    std::memset(to, 0, kRows * width * size);
    for (int block = 0; block < count; ++block) {
      for (int row = 0; row < rows_; ++row) {
        std::memcpy(static_cast<std::byte*>(to) + (row * width + block) * size,
                    next_ + row * row_stride_ + block * block_stride_, size);
      }
    }
  }

  const std::byte* next_ = nullptr;
  int64_t row_stride_ = 0;
  int64_t block_stride_ = 0;
  int64_t word_stride_ = 0;
  int rows_ = 0;
  bool is_dense_ = false;
};

}  // namespace ragtile::cpu
