// The row operations of ops/moe/row_ops.hpp. They are bound by memory, and a thread takes one
// vector.
#include <algorithm>
#include <bit>

#include "cuda/common/block_fp8.cuh"
#include "cuda/common/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {
namespace {

template <int kCount>
struct Vectors {
  using Math = ptx::ApproximateMath;
  static constexpr int kLength = kCount;

  static __device__ __forceinline__ void prefetch(const View& view, uint32_t row, uint32_t column) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength>::prefetch(view, {0, row, column});
    });
  }

  static __device__ __forceinline__ void load(const View& view, uint32_t row, uint32_t column,
                                              float (&values)[kLength]) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength> vector;
      vector.load(view, {0, row, column});
      vector.unpack(values);
    });
  }

  template <int kRows, class Visitor>
  static __device__ __forceinline__ void load_each(const View& view, const int32_t (&rows)[kRows],
                                                   uint32_t column, Visitor visit) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength> vectors[kRows];
      if (Vector<Number, kLength>::is_whole_in_every_row(view, column)) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (rows[i] != kNoExpert) vectors[i].stream_whole(view.at<Number>(0, rows[i], column));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          vectors[i].load(view, {0, static_cast<uint32_t>(rows[i]), column});
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float values[kLength];
        vectors[i].unpack(values);
        if (rows[i] != kNoExpert) visit(i, values);
      }
    });
  }

  static __device__ __forceinline__ void copy_codes(const View& from, uint32_t from_row,
                                                    const View& to, uint32_t to_row,
                                                    uint32_t column) {
    Vector<formats::E4M3, kLength> codes;
    codes.load(from, {0, from_row, column});
    codes.store(to, {0, to_row, column});
  }

  static __device__ __forceinline__ void round_to_bfloat16(float (&values)[kLength]) {
    Vector<formats::BFloat16, kLength> vector;
    vector.pack(values);
    vector.unpack(values);
  }

  static __device__ __forceinline__ void store(const View& view, uint32_t row, uint32_t column,
                                               const float (&values)[kLength]) {
    visit_float(view.dtype, [&]<class Number>(Number) {
      Vector<Number, kLength> vector;
      vector.pack(values);
      vector.store(view, {0, row, column});
    });
  }
};

using ShortVectors = Vectors<8>;  // one vector of BF16
using LongVectors = Vectors<16>;  // one vector of FP8
using Pairs = Vectors<2>;

template <class Op, int kTeam>
struct Parameters {
  Op op;
  PatchGrid<kTeam> grid;
};

template <class Op, int kTeam>
void launch_on_grid(void (*kernel)(Parameters<Op, kTeam>), const Op& op, int32_t rows,
                    int32_t across, Queue queue) {
  if (rows == 0 || across == 0) return;
  const Parameters<Op, kTeam> parameters{op, {1, rows, across}};
  launch(DeviceScope(queue), kernel, parameters.grid.shape(), parameters);
}

template <class Op, class OwnVectors = ShortVectors>
__global__ void __launch_bounds__(kPatchThreads)
    row_op_kernel(const __grid_constant__ Parameters<Op, 1> parameters) {
  const ThreadCoordinate thread = parameters.grid.thread();
  const uint32_t column = thread.patch_column * OwnVectors::kLength;
  if constexpr (std::is_same_v<Op, EarlyCombine>) {
    // This kernel is shorter than the next one's start-up, which can overlap the previous one.
    ptx::griddepcontrol_launch_dependents();
    if (!thread.has_patch) return;
    parameters.op.template compute<OwnVectors>(thread.patch_row, column,
                                               [] { ptx::griddepcontrol_wait(); });
  } else {
    ptx::griddepcontrol_wait();
    if (!thread.has_patch || leaves_out(parameters.op, thread.patch_row)) return;
    parameters.op.template compute<OwnVectors>(thread.patch_row, column);
  }
}

constexpr int kBlockTeam = kBlockK / LongVectors::kLength;

template <class Op>
__global__ void __launch_bounds__(kPatchThreads)
    quantizing_kernel(const __grid_constant__ Parameters<Op, kBlockTeam> parameters) {
  const Op& op = parameters.op;
  const ThreadCoordinate thread = parameters.grid.thread();
  const uint32_t column = thread.patch_column * kBlockK + thread.member * LongVectors::kLength;
  if constexpr (std::is_same_v<Op, QuantizingScatter>) {
    // The sort that runs meanwhile leaves memory idle.
    if (blockIdx.x < kEarlyBlocks && thread.has_patch)
      LongVectors::prefetch(op.tokens, thread.patch_row, column);
  }
  ptx::griddepcontrol_wait();
  const bool has_row = thread.has_patch && !leaves_out(op, thread.patch_row);
  float values[LongVectors::kLength];
  op.template read<LongVectors>(has_row ? thread.patch_row : kNoRow, column, values);
  const BlockEncoder encoder(team_amax<kBlockTeam>(values));
  const auto codes = encoder.encode(values);
  if (!has_row) return;
  op.for_each_target(thread.patch_row, [&](uint32_t row) {
    codes.store(op.rows.data.with_dense_rows(), {0, row, column});
    if (thread.member == 0) {
      *op.rows.scales.template at<formats::Float32>(0, row, thread.patch_column) = encoder.scale();
    }
  });
}

template <class Op>
struct TokenParameters {
  Op op;
  uint32_t rows;
  int team_shift;  // a row has 2 to this many threads, from a warp to a block
};

constexpr int kHeldVectors = 2;

// A thread holds its first vectors of the row while the team finds the amax, and reads any others
// twice.
template <class Op>
__global__ void __launch_bounds__(kPatchThreads, 2)
    token_kernel(const __grid_constant__ TokenParameters<Op> parameters) {
  using Values = float[LongVectors::kLength];
  const auto& [op, rows, team_shift] = parameters;
  const uint32_t row = (blockIdx.x * (kPatchThreads >> team_shift)) + (threadIdx.x >> team_shift);
  const uint32_t step = LongVectors::kLength << team_shift;
  const uint32_t first = threadIdx.x * LongVectors::kLength % step;
  ptx::griddepcontrol_wait();
  const bool has_row = row < rows && !leaves_out(op, row);
  const uint32_t columns = has_row ? op.rows.data.columns : 0;
  uint32_t amax = 0;
  const auto read = [&](uint32_t column, Values& values) {
    op.template read<LongVectors>(column < columns ? row : kNoRow, column, values);
  };
  const auto measure = [&](const Values& values) {
    amax = max(amax, bits_of(team_amax<1>(values)));
  };
  Values held[kHeldVectors];
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) read(first + i * step, held[i]);
#pragma unroll 1
  for (uint32_t column = first + kHeldVectors * step; column < columns; column += step) {
    Values values;
    read(column, values);
    measure(values);
  }
#pragma unroll
  for (const Values& values : held) measure(values);

  __shared__ uint32_t by_warp[kPatchThreads / kWarpThreads];
  const uint32_t warp = threadIdx.x / kWarpThreads;
  amax = __reduce_max_sync(kAllLanes, amax);
  if (const uint32_t team_warps = (1 << team_shift) / kWarpThreads; team_warps > 1) {
    if (ptx::lane() == 0) by_warp[warp] = amax;
    __syncthreads();
    amax = __reduce_max_sync(kAllLanes, by_warp[warp ^ (ptx::lane() & (team_warps - 1))]);
  }

  const BlockEncoder encoder(float_of(amax));
  const auto write = [&](uint32_t column, Values& values) {
    if (column >= columns) return;
    const auto codes = encoder.encode(values);
    op.for_each_target(row, [&](uint32_t target) {
      codes.store(op.rows.data.with_dense_rows(), {0, target, column});
      if (column == 0)
        *op.rows.scales.template at<formats::Float32>(0, target, 0) = encoder.scale();
    });
  };
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) write(first + i * step, held[i]);
#pragma unroll 1
  for (uint32_t column = first + kHeldVectors * step; column < columns; column += step) {
    Values values;
    read(column, values);
    write(column, values);
  }
}

template <class Op>
void launch_per_token(const Op& op, Queue queue) {
  if (op.source().empty()) return;
  const auto wanted = ceil_div<uint32_t>(op.rows.data.columns, kHeldVectors * LongVectors::kLength);
  const uint32_t team = std::clamp<uint32_t>(std::bit_ceil(wanted), kWarpThreads, kPatchThreads);
  const uint32_t rows = op.source().rows;
  launch(DeviceScope(queue), token_kernel<Op>,
         {dim3(ceil_div(rows, kPatchThreads / team)), kPatchThreads},
         {op, rows, std::countr_zero(team)});
}

struct WarpTeam {
  using Vectors = ShortVectors;
  static constexpr int kSize = kWarpThreads;

  int member;

  template <class Number>
  __device__ __forceinline__ Number sum(Number value) const {
    return team_sum<kSize>(value);
  }
};

template <class Op>
__global__ void __launch_bounds__(kPatchThreads)
    team_kernel(const __grid_constant__ Parameters<Op, WarpTeam::kSize> parameters) {
  const ThreadCoordinate thread = parameters.grid.thread();
  ptx::griddepcontrol_wait();
  if (thread.has_patch) parameters.op.compute(thread.patch_row, WarpTeam{ptx::lane()});
}

}  // namespace

template <RowOp Op>
void run(const Op& op, Queue queue) {
  if constexpr (std::is_same_v<Op, EarlyCombine>) {
    // A small sum takes the time of one thread's instructions.
    if (int64_t{op.tokens.rows} * op.tokens.columns <= 1 << 16)
      return launch_on_grid(row_op_kernel<Op, Pairs>, op, op.tokens.rows,
                            ceil_div(op.tokens.columns, Pairs::kLength), queue);
  }
  const int32_t across = ceil_div(op.extent().columns, ShortVectors::kLength);
  launch_on_grid(row_op_kernel<Op>, op, op.extent().rows, across, queue);
}

template void run(const Scatter&, Queue);
template void run(const CodeScatter&, Queue);
template void run(const Convert&, Queue);
template void run(const Combine&, Queue);
template void run(const EarlyCombine&, Queue);
template void run(const SplitFloats&, Queue);
template void run(const Gate&, Queue);
template void run(const WeightScatter&, Queue);
template void run(const RouterGradient&, Queue);
template void run(const PackFactor&, Queue);
template void run(const AddRows&, Queue);

template <QuantizingRowOp Op>
void run(const Op& op, Queue queue) {
  if (op.rows.is_per_token()) return launch_per_token(op, queue);
  launch_on_grid(quantizing_kernel<Op>, op, op.source().rows, op.rows.scales.columns, queue);
}

template void run(const QuantizingScatter&, Queue);
template void run(const QuantizingConvert&, Queue);
template void run(const QuantizingGate&, Queue);

template <TeamOp Op>
void run(const Op& op, Queue queue) {
  launch_on_grid(team_kernel<Op>, op, op.items(), 1, queue);
}

template void run(const MergeRuns&, Queue);
template void run(const BiasProducts&, Queue);

}  // namespace ragtile::gpu
