// The steps of plan/steps.hpp that are bound by memory: a thread takes one run of one row.
#include "cuda/quantize/block_fp8.cuh"
#include "cuda/quantize/grid.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

template <int kCount>
struct Runs {
  static constexpr int kLength = kCount;

  static __device__ __forceinline__ void prefetch(const plan::View& view, uint32_t row,
                                                  uint32_t column) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      Run<Number, kLength>::prefetch(view, {0, row, column});
    });
  }

  static __device__ __forceinline__ void load(const plan::View& view, uint32_t row, uint32_t column,
                                              float (&values)[kLength]) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      Run<Number, kLength> run;
      run.load(view, {0, row, column});
      run.unpack(values);
    });
  }

  template <int kRows, class Visitor>
  static __device__ __forceinline__ void load_each(const plan::View& view,
                                                   const int32_t (&rows)[kRows], uint32_t column,
                                                   Visitor visit) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      Run<Number, kLength> runs[kRows];
      if (Run<Number, kLength>::is_whole_in_every_row(view, column)) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (rows[i] != plan::kNoExpert) runs[i].stream_whole(view.at<Number>(0, rows[i], column));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          runs[i].load(view, {0, static_cast<uint32_t>(rows[i]), column});
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float values[kLength];
        runs[i].unpack(values);
        if (rows[i] != plan::kNoExpert) visit(i, values);
      }
    });
  }

  static __device__ __forceinline__ void round_to_bfloat16(float (&values)[kLength]) {
    Run<formats::BFloat16, kLength> run;
    run.pack(values);
    run.unpack(values);
  }

  static __device__ __forceinline__ void store(const plan::View& view, uint32_t row,
                                               uint32_t column, const float (&values)[kLength]) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      Run<Number, kLength> run;
      run.pack(values);
      run.store(view, {0, row, column});
    });
  }
};

using ShortRuns = Runs<8>;  // one vector of BF16
using LongRuns = Runs<16>;  // one vector of FP8

template <class Step, int kTeam>
struct Parameters {
  Step step;
  PatchGrid<kTeam> grid;
};

template <class Step, int kTeam>
void launch_on_grid(void (*kernel)(Parameters<Step, kTeam>), const Step& step, int32_t rows,
                    int32_t across, Queue queue) {
  if (rows == 0 || across == 0) return;
  const Parameters<Step, kTeam> parameters{step, {1, rows, across}};
  launch(DeviceScope(queue), kernel, parameters.grid.shape(), parameters);
}

template <class Step>
__global__ void __launch_bounds__(kPatchThreads)
    run_kernel(const __grid_constant__ Parameters<Step, 1> parameters) {
  const Seat seat = parameters.grid.seat();
  ptx::wait_for_previous_kernel();
  if (!seat.has_patch) return;
  parameters.step.template compute<ShortRuns>(seat.patch_row,
                                              seat.patch_column * ShortRuns::kLength);
}

constexpr int kBlockTeam = plan::kSliceDepth / LongRuns::kLength;

template <class Step>
__global__ void __launch_bounds__(kPatchThreads)
    quantizing_kernel(const __grid_constant__ Parameters<Step, kBlockTeam> parameters) {
  const Step& step = parameters.step;
  const Seat seat = parameters.grid.seat();
  const uint32_t column = seat.patch_column * plan::kSliceDepth + seat.member * LongRuns::kLength;
  const uint32_t source_row = seat.has_patch ? seat.patch_row : kNoRow;
  if constexpr (std::is_same_v<Step, plan::QuantizingScatter>) {
    // The sort that runs meanwhile leaves memory idle.
    if (blockIdx.x < kEarlyBlocks) LongRuns::prefetch(step.tokens, source_row, column);
  }
  ptx::wait_for_previous_kernel();
  float values[LongRuns::kLength];
  step.template read<LongRuns>(source_row, column, values);
  const BlockEncoder encoder(team_largest<kBlockTeam>(values));
  const auto codes = encoder.encode(values);
  if (!seat.has_patch) return;
  step.for_each_target(seat.patch_row, [&](uint32_t row) {
    codes.store(step.rows.data.with_dense_rows(), {0, row, column});
    if (seat.member == 0) {
      *step.rows.scales.template at<formats::Float32>(0, row, seat.patch_column) = encoder.scale();
    }
  });
}

__global__ void __launch_bounds__(kPatchThreads) slot_products_kernel(
    const __grid_constant__ Parameters<plan::SlotProducts, kWarpThreads> parameters) {
  const Seat seat = parameters.grid.seat();
  ptx::wait_for_previous_kernel();
  if (!seat.has_patch) return;
  float sum = parameters.step.partial_sum<ShortRuns>(seat.patch_row, seat.member, kWarpThreads);
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (seat.member == 0) parameters.step.out[seat.patch_row] = sum;
}

}  // namespace

template <plan::RunStep Step>
void run(const Step& step, Queue queue) {
  const int32_t across = ceil_div(step.extent().columns, ShortRuns::kLength);
  launch_on_grid(run_kernel<Step>, step, step.extent().rows, across, queue);
}

template void run(const plan::Scatter&, Queue);
template void run(const plan::Combine&, Queue);
template void run(const plan::Gate&, Queue);
template void run(const plan::GateGradient&, Queue);

template <plan::QuantizingStep Step>
void run(const Step& step, Queue queue) {
  launch_on_grid(quantizing_kernel<Step>, step, step.source().rows, step.rows.scales.columns,
                 queue);
}

template void run(const plan::QuantizingScatter&, Queue);
template void run(const plan::QuantizingGate&, Queue);

void run(const plan::SlotProducts& step, Queue queue) {
  launch_on_grid(slot_products_kernel, step, step.slots(), 1, queue);
}

}  // namespace ragtile::gpu
