// The steps of plan/steps.hpp that are bound by memory: a thread takes one run of one row.
#include "cuda/quantize/block_fp8.cuh"
#include "cuda/quantize/grid.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

template <int kCount>
struct Runs {
  static constexpr int kLength = kCount;

  static __device__ __forceinline__ void load(const plan::View& view, uint32_t row, uint32_t column,
                                              float (&values)[kLength]) {
    plan::visit_float(view.dtype, [&]<class Number>(Number) {
      Run<Number, kLength> run;
      run.load(view, {0, row, column});
      run.unpack(values);
    });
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

__global__ void __launch_bounds__(kPatchThreads) quantizing_scatter_kernel(
    const __grid_constant__ Parameters<plan::QuantizingScatter, kBlockTeam> parameters) {
  const plan::QuantizingScatter& step = parameters.step;
  const Seat seat = parameters.grid.seat();
  const uint32_t column = seat.patch_column * plan::kSliceDepth + seat.member * LongRuns::kLength;
  ptx::wait_for_previous_kernel();
  float values[LongRuns::kLength];
  LongRuns::load(step.tokens, seat.has_patch ? seat.patch_row : kNoRow, column, values);
  const auto block = to_block_fp8(values, team_largest<kBlockTeam>(values));
  if (!seat.has_patch) return;
  step.routing.for_each_slot(seat.patch_row, [&](uint32_t row, float) {
    block.codes.store(step.rows.data.with_dense_rows(), {0, row, column});
    if (seat.member == 0) {
      *step.rows.scales.at<formats::Float32>(0, row, seat.patch_column) = block.scale;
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

void run(const plan::QuantizingScatter& step, Queue queue) {
  launch_on_grid(quantizing_scatter_kernel, step, step.tokens.rows, step.rows.scales.columns,
                 queue);
}

void run(const plan::SlotProducts& step, Queue queue) {
  launch_on_grid(slot_products_kernel, step, step.slots(), 1, queue);
}

}  // namespace ragtile::gpu
