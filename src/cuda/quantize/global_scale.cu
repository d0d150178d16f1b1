// The scales themselves are the workspace: cleared, raised to each matrix's largest finite
// magnitude, and then converted.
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

struct Search {
  View x;
  View scales;
  PatchGrid<kTeam> grid;
};

template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    search_kernel(const __grid_constant__ Search search) {
  const ThreadCoordinate thread = search.grid.thread();
  ptx::griddepcontrol_wait();
  Vector<Input, kVectorLength> inputs[kVectorsEach];
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    const uint32_t column =
        thread.patch_column * kPatchColumns + (vector * kTeam + thread.member) * kVectorLength;
    inputs[vector].load(search.x,
                        {thread.matrix, thread.has_patch ? thread.patch_row : kNoRow, column});
  }
  uint32_t amax = 0;
#pragma unroll
  for (const auto& input : inputs) {
    float values[kVectorLength];
    input.unpack(values);
#pragma unroll
    for (const float value : values) amax = max(amax, formats::finite_magnitude_bits(value));
  }
  amax = team_max<kPatchThreads>(amax);
  if (threadIdx.x == 0 && thread.has_patch) {
    atomicMax(search.scales.at<uint32_t>(0, 0, thread.matrix), amax);
  }
}

template <bool kClear>
__global__ void __launch_bounds__(kPatchThreads) update_kernel(const View scales) {
  const uint32_t matrix = blockIdx.x * kPatchThreads + threadIdx.x;
  ptx::griddepcontrol_wait();
  if (matrix >= scales.columns) return;
  float& scale = *scales.at<float>(0, 0, matrix);
  scale = kClear ? 0 : formats::Nvfp4::default_global_scale(scale);
}

}  // namespace

void find_global_scale(const DeviceScope& scope, const View& x, const View& scales) {
  if (scales.empty()) return;
  const LaunchShape one_thread_each{dim3(ceil_div(scales.columns, kPatchThreads)), kPatchThreads};
  launch(scope, update_kernel<true>, one_thread_each, scales);
  if (!x.empty()) {
    const Search search{x, scales, {x.matrices, x.rows, ceil_div(x.columns, kPatchColumns)}};
    visit_float(x.dtype, [&]<class Input>(Input) {
      launch(scope, search_kernel<Input>, search.grid.shape(), search);
    });
  }
  launch(scope, update_kernel<false>, one_thread_each, scales);
}

}  // namespace ragtile::gpu
