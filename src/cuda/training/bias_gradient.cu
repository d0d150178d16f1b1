// A thread block sums 64 columns of one group, in an order that depends on nothing but its size.
#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kVectorLength = 8;
constexpr int kVectorsAcross = 8;
constexpr int kColumns = kVectorLength * kVectorsAcross;
constexpr int kRowsAtOnce = kPatchThreads / kVectorsAcross;
constexpr int kLoadsInFlight = 4;

struct Parameters {
  BiasGradientProblem problem;
  PatchGrid<kPatchThreads> grid;
};

template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    bias_gradient_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ float partial_sums[kRowsAtOnce][kColumns];
  const BiasGradientProblem& problem = parameters.problem;
  const View& out = problem.out;
  const Groups& groups = problem.groups;
  const ThreadCoordinate thread = parameters.grid.thread();
  const auto group = static_cast<int32_t>(thread.patch_row);
  const uint32_t first_column = thread.patch_column * kColumns;
  const uint32_t own_row = thread.member / kVectorsAcross;
  const uint32_t own_column = thread.member % kVectorsAcross * kVectorLength;
  ptx::griddepcontrol_wait();

  const bool valid = groups.is_valid(group);
  const RowRange rows = valid ? groups.rows(group) : RowRange{};
  float accumulators[kVectorLength] = {};
  for (uint32_t first = rows.begin + own_row; first < rows.end;
       first += kLoadsInFlight * kRowsAtOnce) {
    Vector<Input, kVectorLength> vectors[kLoadsInFlight];
    float weights[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t row = first + i * kRowsAtOnce;
      const uint32_t source = row < rows.end ? problem.source_of(row) : kNoRow;
      weights[i] = row < rows.end ? problem.weight_of(row) : 0;
      vectors[i].load(problem.dy, {0, source, first_column + own_column});
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      float values[kVectorLength];
      vectors[load].unpack(values);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i)
        accumulators[i] = fmaf(weights[load], values[i], accumulators[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) partial_sums[own_row][own_column + i] = accumulators[i];
  __syncthreads();

  if (thread.member >= kColumns || first_column + thread.member >= out.columns) return;
  float sum = valid ? 0 : float_of(kFloatNan);
  for (const auto& row : partial_sums) sum += row[thread.member];
  *out.at<float>(0, group, first_column + thread.member) = sum;
}

}  // namespace

void run(const BiasGradientProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const View& out = problem.out;
  const Parameters parameters{problem, {1, out.rows, ceil_div(out.columns, kColumns)}};
  visit_float(problem.dy.dtype, [&]<class Input>(Input) {
    launch(scope, bias_gradient_kernel<Input>, parameters.grid.shape(), parameters);
  });
}

}  // namespace ragtile::gpu
