// The products with an adapter's factors. They are bound by memory, so each lane loads whole
// vectors straight into the operands of mma.sync. That permutes an MMA's elements, but alike in all
// of its matrices.
#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/ptx/mma.cuh"

namespace ragtile::gpu {
namespace {

using formats::BFloat16;
using ptx::kMmaM;
using ptx::kMmaN;
using ptx::kRowLanes;

constexpr int kLength = 8;
constexpr int kWarpColumns = kRowLanes * kLength;  // of a row, in one load
using Piece = Vector<BFloat16, kLength>;
static_assert(kRankStep == kMmaM);

// A lane's row of an MMA's first operand, and its place among the lanes that share that row.
__device__ __forceinline__ uint32_t lane_row() { return ptx::lane() / kRowLanes; }
__device__ __forceinline__ uint32_t lane_column() { return ptx::lane() % kRowLanes; }

// Up to 16 rows of one group. Each group leaves room for one more tile than its rows fill, so that
// its first tile's number needs no sum over the groups before it.
struct RowTile {
  static int32_t most(const Groups& groups) { return groups.total_rows / kMmaM + groups.count; }

  __device__ RowTile(const Groups& groups, int32_t number) {
    const auto first_of = [&](int32_t other) { return groups.rows(other).begin / kMmaM + other; };
    for (int32_t last = groups.count - 1; group < last;) {
      const int32_t middle = (group + last + 1) / 2;
      first_of(middle) <= number ? group = middle : last = middle - 1;
    }
    const RowRange all = groups.rows(group);
    const int64_t begin = all.begin + int64_t{number - first_of(group)} * kMmaM;
    is_empty = begin >= all.end;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = begin + lane_row() + half * 8;
      rows[half] = row < all.end ? static_cast<uint32_t>(row) : kNoRow;
    }
  }

  int32_t group = 0;
  bool is_empty;
  uint32_t rows[2];  // this lane's
};

template <class Op>
struct Parameters {
  Op op;
  PatchGrid<kWarpThreads> grid;
};

// A warp takes a tile, and 16 ranks.
__global__ void __launch_bounds__(kPatchThreads)
    shrink_kernel(const __grid_constant__ Parameters<Shrink> parameters) {
  constexpr int kLoads = kLengthStep / kWarpColumns;
  const Shrink& op = parameters.op;
  const ThreadCoordinate thread = parameters.grid.thread();
  ptx::griddepcontrol_wait();
  if (!thread.has_patch) return;
  const RowTile tile(op.groups, static_cast<int32_t>(thread.patch_row));
  if (tile.is_empty) return;
  const uint32_t first_rank = thread.patch_column * kRankStep;
  uint32_t sources[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    sources[half] = tile.rows[half] == kNoRow ? kNoRow : op.rows.source(tile.rows[half]);

  float sums[2][4] = {};
#pragma unroll 1
  for (uint32_t k = lane_column() * kLength; k < op.factor.columns; k += kLengthStep) {
    Piece rows[kLoads][2];
    Piece factors[kLoads][2];
#pragma unroll
    for (int i = 0; i < kLoads * 2; ++i) {
      const uint32_t column = k + i / 2 * kWarpColumns;
      rows[i / 2][i % 2].load(op.rows.matrix.with_dense_rows(), {0, sources[i % 2], column});
      factors[i / 2][i % 2].load_whole(op.factor.with_dense_rows().at<BFloat16>(
          tile.group, first_rank + i % 2 * kMmaN + lane_row(), column));
    }
#pragma unroll
    for (int i = 0; i < kLoads * 2; ++i) {
      const int word = i % 2 * 2;
      const auto& [upper, lower] = rows[i / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Piece& factor = factors[i / 2][half];
        ptx::mma_bf16(
            sums[half],
            {upper.words[word], lower.words[word], upper.words[word + 1], lower.words[word + 1]},
            {factor.words[word], factor.words[word + 1]});
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (tile.rows[i % 2] == kNoRow) continue;
    const float* const pair = &sums[i / 2][i % 2 * 2];
    *reinterpret_cast<uint32_t*>(op.thin.with_dense_rows().at<BFloat16>(
        0, tile.rows[i % 2], first_rank + i / 2 * kMmaN + lane_column() * 2)) =
        ptx::pack_halves<BFloat16>(pair[0], pair[1]);
  }
}

constexpr int kExpandedColumns = 512;

// A warp takes a tile, and kExpandedColumns of its columns. Four MMAs take turns at a load's pairs
// of columns, so that a lane's results are one vector.
template <class Out>
__global__ void __launch_bounds__(kPatchThreads)
    expand_kernel(const __grid_constant__ Parameters<Expand> parameters) {
  constexpr int kLoads = 2;
  constexpr int kMmas = kLength / 2;
  using Ranks = Vector<BFloat16, kRankStep / kRowLanes>;
  const Expand& op = parameters.op;
  const ThreadCoordinate thread = parameters.grid.thread();
  ptx::griddepcontrol_wait();
  if (!thread.has_patch) return;
  const RowTile tile(op.groups, static_cast<int32_t>(thread.patch_row));
  if (tile.is_empty) return;
  const View out = op.out.with_dense_rows();
  const uint32_t end = min<uint32_t>((thread.patch_column + 1) * kExpandedColumns, out.columns);
#pragma unroll 1
  for (uint32_t first = thread.patch_column * kExpandedColumns; first < end;
       first += kLoads * kWarpColumns) {
    const auto place = [&](int i) {
      return Coordinate{0, tile.rows[i % 2],
                        first + i / 2 * kWarpColumns + lane_column() * kLength};
    };
    Vector<Out, kLength> results[kLoads * 2];
#pragma unroll
    for (int i = 0; i < kLoads * 2; ++i) results[i].load(out, place(i));
    float sums[kLoads][kMmas][4] = {};
#pragma unroll 1
    for (uint32_t rank = lane_column() * 4; rank < op.thin.columns; rank += kRankStep) {
      Ranks thin[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (tile.rows[half] != kNoRow)
          thin[half].load_whole(op.thin.with_dense_rows().at<BFloat16>(0, tile.rows[half], rank));
      }
#pragma unroll
      for (int i = 0; i < kLoads * kMmas; ++i) {
        const uint32_t column = first + i / kMmas * kWarpColumns + lane_row() / 2 * kLength +
                                i % kMmas * 2 + lane_row() % 2;
        Ranks factor;
        factor.load_whole(op.factor.with_dense_rows().at<BFloat16>(tile.group, column, rank));
        ptx::mma_bf16(sums[i / kMmas][i % kMmas],
                      {thin[0].words[0], thin[1].words[0], thin[0].words[1], thin[1].words[1]},
                      {factor.words[0], factor.words[1]});
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads * 2; ++i) {
      float values[kLength];
      results[i].unpack(values);
#pragma unroll
      for (int j = 0; j < kLength; ++j) values[j] += sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      results[i].pack(values);
      results[i].store(out, place(i));
    }
  }
}

constexpr int kGradientWarps = 4;
constexpr int kGradientColumns = kMmaN * kLength;

// A block takes a group, 16 ranks and 64 columns. Its warps take the rows in turn, 16 at a time,
// and their sums are then added in order. An MMA sums over rows, so it needs pairs from two of
// them.
__global__ void __launch_bounds__(kGradientWarps* kWarpThreads)
    factor_gradient_kernel(const __grid_constant__ FactorGradient op) {
  constexpr int kOwnRows = kMmaM / kRowLanes;
  const uint32_t across = ceil_div(op.out.columns, kGradientColumns);
  const uint32_t group = blockIdx.x / across;
  const uint32_t first_column = blockIdx.x % across * kGradientColumns;
  const uint32_t first_rank = blockIdx.y * kRankStep;
  const uint32_t warp = threadIdx.x / kWarpThreads;
  ptx::griddepcontrol_wait();
  const RowRange all = op.groups.rows(static_cast<int32_t>(group));
  float sums[kLength][4] = {};
#pragma unroll 1
  for (uint32_t first = all.begin + warp * kMmaM; first < all.end;
       first += kGradientWarps * kMmaM) {
    uint32_t sources[kOwnRows];
    uint32_t thin[kOwnRows];
    float weights[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const auto row =
          static_cast<int32_t>(min<uint32_t>(first + lane_column() * kOwnRows + i, all.end - 1));
      sources[i] = op.rows.source(row);
      thin[i] = *reinterpret_cast<const uint32_t*>(
          op.thin.with_dense_rows().at<BFloat16>(0, row, first_rank + lane_row() * 2));
      weights[i] = op.row_weights == nullptr ? 1 : op.row_weights[row];
    }
    Piece rows[kOwnRows];
    float2 ranks[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const bool has_row = first + lane_column() * kOwnRows + i < all.end;
      rows[i].load(op.rows.matrix.with_dense_rows(),
                   {0, has_row ? sources[i] : kNoRow, first_column + lane_row() * kLength});
      const float2 pair = ptx::unpack_halves<BFloat16>(thin[i]);
      ranks[i] = has_row ? float2{pair.x * weights[i], pair.y * weights[i]} : float2{};
    }
    const uint4 transposed = {ptx::pack_halves<BFloat16>(ranks[0].x, ranks[1].x),
                              ptx::pack_halves<BFloat16>(ranks[0].y, ranks[1].y),
                              ptx::pack_halves<BFloat16>(ranks[2].x, ranks[3].x),
                              ptx::pack_halves<BFloat16>(ranks[2].y, ranks[3].y)};
#pragma unroll
    for (int j = 0; j < kLength; ++j) {
      const auto pair = [&](int i) {
        return ptx::prmt(rows[i].words[j / 2], rows[i + 1].words[j / 2],
                         j % 2 == 0 ? 0x5410 : 0x7632);
      };
      ptx::mma_bf16(sums[j], transposed, {pair(0), pair(2)});
    }
  }

  __shared__ float by_warp[kGradientWarps][kRankStep][kGradientColumns + 1];
#pragma unroll
  for (int i = 0; i < kLength * 4; ++i) {
    const uint32_t column = (lane_column() * 2 + i % 2) * kLength + i / 4;
    by_warp[warp][lane_row() * 2 + i % 4 / 2][column] = sums[i / 4][i % 4];
  }
  __syncthreads();
  const bool is_by_rank = op.out.row_stride < op.out.column_stride;
  for (uint32_t i = threadIdx.x; i < kRankStep * kGradientColumns; i += blockDim.x) {
    const uint32_t rank = is_by_rank ? i % kRankStep : i / kGradientColumns;
    const uint32_t column = is_by_rank ? i / kRankStep : i % kGradientColumns;
    if (first_rank + rank >= op.out.rows || first_column + column >= op.out.columns) continue;
    float sum = 0;
#pragma unroll
    for (const auto& own : by_warp) sum += own[rank][column];
    visit_float(op.out.dtype, [&]<class Out>(Out) {
      *op.out.at<Out>(group, first_rank + rank, first_column + column) = Out::from(sum);
    });
  }
}

template <class Op>
void launch_on_tiles(void (*kernel)(Parameters<Op>), const Op& op, int32_t across, Queue queue) {
  const Parameters<Op> parameters{op, {1, RowTile::most(op.groups), across}};
  launch(DeviceScope(queue), kernel, parameters.grid.shape(), parameters);
}

}  // namespace

void run(const Shrink& op, Queue queue) {
  launch_on_tiles(shrink_kernel, op, op.thin.columns / kRankStep, queue);
}

void run(const Expand& op, Queue queue) {
  visit_float(op.out.dtype, [&]<class Out>(Out) {
    launch_on_tiles(expand_kernel<Out>, op, ceil_div(op.out.columns, kExpandedColumns), queue);
  });
}

void run(const FactorGradient& op, Queue queue) {
  const dim3 grid(op.out.matrices * ceil_div(op.out.columns, kGradientColumns),
                  ceil_div(op.out.rows, kRankStep));
  launch(DeviceScope(queue), factor_gradient_kernel, {grid, kGradientWarps * kWarpThreads}, op);
}

}  // namespace ragtile::gpu
