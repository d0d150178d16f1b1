// A thread block sums 64 columns of one group, in an order that depends on nothing but its size.
#include "cuda/quantize/grid.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kRunLength = 8;
constexpr int kRunsAcross = 8;
constexpr int kColumns = kRunLength * kRunsAcross;
constexpr int kRowsAtOnce = kPatchThreads / kRunsAcross;
constexpr int kLoadsInFlight = 4;

struct Parameters {
  plan::BiasGradientProblem problem;
  PatchGrid<kPatchThreads> grid;
};

template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    bias_gradient_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ float partial_sums[kRowsAtOnce][kColumns];
  const auto& [dy, out, groups] = parameters.problem;
  const Seat seat = parameters.grid.seat();
  const auto group = static_cast<int32_t>(seat.patch_row);
  const uint32_t first_column = seat.patch_column * kColumns;
  const uint32_t own_row = seat.member / kRunsAcross;
  const uint32_t own_column = seat.member % kRunsAcross * kRunLength;
  ptx::wait_for_previous_kernel();

  const bool valid = groups.is_valid(group);
  const plan::RowRange rows = valid ? groups.rows(group) : plan::RowRange{};
  float sums[kRunLength] = {};
  for (uint32_t first = rows.begin + own_row; first < rows.end;
       first += kLoadsInFlight * kRowsAtOnce) {
    Run<Input, kRunLength> runs[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t row = first + i * kRowsAtOnce;
      runs[i].load(dy, {0, row < rows.end ? row : kNoRow, first_column + own_column});
    }
#pragma unroll
    for (const auto& run : runs) {
      float values[kRunLength];
      run.unpack(values);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) sums[i] += values[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) partial_sums[own_row][own_column + i] = sums[i];
  __syncthreads();

  if (seat.member >= kColumns || first_column + seat.member >= out.columns) return;
  float sum = valid ? 0 : float_of(kFloatNan);
  for (const auto& row : partial_sums) sum += row[seat.member];
  *out.at<float>(0, group, first_column + seat.member) = sum;
}

}  // namespace

void run(const plan::BiasGradientProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const plan::View& out = problem.out;
  const Parameters parameters{problem, {1, out.rows, ceil_div(out.columns, kColumns)}};
  plan::visit_float(problem.dy.dtype, [&]<class Input>(Input) {
    launch(scope, bias_gradient_kernel<Input>, parameters.grid.shape(), parameters);
  });
}

}  // namespace ragtile::gpu
