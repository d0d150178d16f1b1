// Decisions that the host takes without seeing the group sizes.
#pragma once

#include "plan/problems.hpp"
#include "plan/schedule.hpp"

namespace ragtile::plan {

enum class Kernel { kNarrow, kWide, kPaired };

// Pairs load less and read memory in a better order, but are slower to start.
template <class RowGroups>
Kernel wide_or_paired(const RowGroups& groups, int columns, int sms) {
  const bool pairs = most_tiles<Wide>(groups, columns) > sms && sms >= Paired::kBlocks &&
                     columns > Paired::kTileColumns;
  return pairs ? Kernel::kPaired : Kernel::kWide;
}

// With few tiles a block is bound by latency, so time goes by waves. A narrow tile takes less than
// a wide one, and about half as long when it has one slab: then even two waves of them pay.
inline Kernel choose_kernel(const Groups& groups, int columns, int sms) {
  const bool one_slab = groups.total_rows <= kSlabRows;
  if (most_tiles<Narrow>(groups, columns) <= (one_slab ? 2 : 1) * sms) return Kernel::kNarrow;
  return wide_or_paired(groups, columns, sms);
}

// Whether every row of the output starts and ends on a multiple of 16 bytes.
RAGTILE_SHARED bool has_whole_vectors(const View& out) {
  const int64_t row_bytes = int64_t{out.columns} * size_of(out.dtype);
  return (reinterpret_cast<uintptr_t>(out.data) | row_bytes) % kAlignment == 0;
}

// The copy engine needs that, and a panel that fills the rows of its box.
inline bool can_store_by_pool(const View& out, int panel_columns) {
  return has_whole_vectors(out) && panel_columns * size_of(out.dtype) >= kSharedRowBytes;
}

}  // namespace ragtile::plan
