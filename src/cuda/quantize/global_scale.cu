// The scales themselves are the workspace: cleared, raised to each matrix's finite amax, and then
// converted.
#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/quantize/global_scale.hpp"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kVectorLength = 8;
constexpr int kTeam = 8;
constexpr int kVectorsEach = 8;  // few blocks, because each ends in an atomic on one address
constexpr int kPatchColumns = kVectorLength * kTeam * kVectorsEach;

struct Amax {
  View x;
  View scales;
  PatchGrid<kTeam> grid;
};

template <class Input>
__device__ __forceinline__ uint32_t finite_amax_bits(const Vector<Input, kVectorLength>& input) {
  uint32_t amax = input.amax_bits();
  if (amax < kFloatInfinity) return amax;
  float values[kVectorLength];
  input.unpack(values);
  amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, formats::finite_magnitude_bits(value));
  return amax;
}

template <class Input>
__global__ void __launch_bounds__(kPatchThreads) amax_kernel(const __grid_constant__ Amax problem) {
  const ThreadCoordinate thread = problem.grid.thread();
  const auto coordinate = [&](uint32_t vector, uint32_t member) {
    return Coordinate{
        thread.matrix, thread.has_patch ? thread.patch_row : kNoRow,
        thread.patch_column * kPatchColumns + (vector * kTeam + member) * kVectorLength};
  };
  if (blockIdx.x < kEarlyBlocks / 4) {  // each member asks for one of its team's cache lines
    Vector<Input, kVectorLength>::prefetch(problem.x, coordinate(thread.member, 0));
  }
  ptx::griddepcontrol_wait();
  Vector<Input, kVectorLength> inputs[kVectorsEach];
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    inputs[vector].load(problem.x, coordinate(vector, thread.member));
  }
  uint32_t amax = 0;
#pragma unroll
  for (const auto& input : inputs) amax = max(amax, finite_amax_bits(input));
  amax = team_max<kPatchThreads>(amax);
  if (threadIdx.x == 0 && thread.has_patch) {
    atomicMax(problem.scales.at<uint32_t>(0, 0, thread.matrix), amax);
  }
}

template <bool kClear>
__global__ void __launch_bounds__(kPatchThreads)
    update_kernel(const __grid_constant__ QuantizeProblem problem) {
  const View& scales = problem.out.global_scale;
  const uint32_t matrix = blockIdx.x * kPatchThreads + threadIdx.x;
  // The next kernel can prefetch meanwhile. Its wait for this one includes the wait below.
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait(false);
  if (matrix >= scales.columns) return;
  float& scale = *scales.at<float>(0, 0, matrix);
  scale = kClear ? 0 : formats::Nvfp4::default_global_scale(scale, problem.search);
}

// Most callers have set their scales, so this is one launch that ends at once. Where a scale is
// zero, a single block reads all that it serves.
template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    find_zeros_kernel(const __grid_constant__ QuantizeProblem problem) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait(false);
  float& scale = *problem.out.global_scale.at<float>(0, 0, blockIdx.x);
  if (scale != 0) return;
  const View x = problem.served_by(static_cast<int32_t>(blockIdx.x));
  uint32_t amax = 0;
  for (uint32_t matrix = 0; matrix < x.matrices; ++matrix) {
    for (uint32_t row = threadIdx.x / kWarpThreads; row < x.rows;
         row += kPatchThreads / kWarpThreads) {
#pragma unroll 4
      for (uint32_t column = ptx::lane() * kVectorLength; column < x.columns;
           column += kWarpThreads * kVectorLength) {
        Vector<Input, kVectorLength> input;
        input.load(x, {matrix, row, column});
        amax = max(amax, finite_amax_bits(input));
      }
    }
  }
  amax = team_max<kPatchThreads>(amax);
  if (threadIdx.x == 0)
    scale = formats::Nvfp4::default_global_scale(float_of(amax), problem.search);
}

}  // namespace

void find_global_scale(const DeviceScope& scope, const QuantizeProblem& problem) {
  const View& scales = problem.out.global_scale;
  if (problem.global_scales() == 0) return;
  if (problem.find == Find::kZeros) {
    return visit_float(problem.x.dtype, [&]<class Input>(Input) {
      launch(scope, find_zeros_kernel<Input>, {dim3(problem.global_scales()), kPatchThreads},
             problem);
    });
  }
  const LaunchShape one_thread_each{dim3(ceil_div(scales.columns, kPatchThreads)), kPatchThreads};
  launch(scope, update_kernel<true>, one_thread_each, problem);
  const View x = problem.x.is_column_major() ? problem.x.transposed() : problem.x;
  if (!x.empty()) {
    const Amax amax{x, scales, {x.matrices, x.rows, ceil_div(x.columns, kPatchColumns)}};
    visit_float(x.dtype, [&]<class Input>(Input) {
      launch(scope, amax_kernel<Input>, amax.grid.shape(), amax);
    });
  }
  launch(scope, update_kernel<false>, one_thread_each, problem);
}

}  // namespace ragtile::gpu
