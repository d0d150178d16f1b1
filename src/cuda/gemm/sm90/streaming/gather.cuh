// Copies a chunk's rows by cp.async. Unlike the grouped kernel's RowGather, it serves any K and
// copies no row twice, at the price of more instructions for each.
#pragma once

#include "cuda/gemm/row_list.hpp"
#include "cuda/gemm/sm90/warps.cuh"

namespace ragtile::gpu::sm90::streaming {

// Fills boxes that lie side by side along K, as TMA would. Bytes past a row's end become zero. Rows
// past the list's end keep their old bytes, which reach only results that are dropped.
template <class Number, int kBoxRows, int kBoxes>
__device__ __forceinline__ void gather_rows(const View& matrix, RowList rows, int32_t first_column,
                                            void* boxes) {
  constexpr int kPieceBytes = sizeof(uint4);
  constexpr int kPieces = kSharedRowBytes / kPieceBytes;
  constexpr int kRowsAtOnce = kWarpThreads / kPieces;
  const uint32_t own_row = ptx::lane() / kPieces;
  const uint32_t piece = ptx::lane() % kPieces;
  const int32_t column = first_column + piece * kPieceBytes / sizeof(Number);
  const int32_t bytes_left =
      min(matrix.columns - column, kBoxes * kSharedRowBytes) * int{sizeof(Number)};
  const auto row_bytes = static_cast<uint32_t>(matrix.row_stride * sizeof(Number));
  const char* source = static_cast<const char*>(matrix.data) + column * sizeof(Number);
  ptx::keep_in_register(source);
  const auto start_of = [&](uint32_t number) { return source + uint64_t{row_bytes} * number; };
  const uint32_t target = ptx::shared_address(boxes);

  if (matrix.columns * sizeof(Number) % kPieceBytes != 0) {
#pragma unroll 1
    for (uint32_t row = own_row; row < rows.count; row += kRowsAtOnce) {
      const char* const start = start_of(rows.numbers[row]);
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box) {
        ptx::cp_async_partial(target + box * sizeof(Box<kBoxRows>) + ptx::swizzled(row, piece),
                              start + box * kSharedRowBytes,
                              max(min(bytes_left - box * kSharedRowBytes, kPieceBytes), 0));
      }
    }
    return;
  }

  // The numbers of a batch are read together, so that their latencies overlap.
  constexpr int kBatch = min(kBoxRows / kRowsAtOnce, 4);
#pragma unroll 1
  for (uint32_t first = 0; first < rows.count; first += kBatch * kRowsAtOnce) {
    uint32_t targets[2];  // the swizzle repeats after these
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      targets[i] =
          target + first * kSharedRowBytes + ptx::swizzled(i * kRowsAtOnce + own_row, piece);
      ptx::keep_in_register(targets[i]);
    }
    uint32_t numbers[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) numbers[i] = rows.numbers[first + i * kRowsAtOnce + own_row];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool listed = i * kRowsAtOnce < static_cast<int32_t>(rows.count - first - own_row);
      const uint32_t row = targets[i % 2] + i / 2 * sizeof(Box<8>);
      const char* const start = start_of(numbers[i]);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        ptx::cp_async_if(listed, row + box * sizeof(Box<kBoxRows>), start + box * kSharedRowBytes,
                         bytes_left <= box * kSharedRowBytes);
      }
    }
    if constexpr (kBatch * kRowsAtOnce == kBoxRows) break;
  }
}

}  // namespace ragtile::gpu::sm90::streaming
