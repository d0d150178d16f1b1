// The scales themselves are the workspace: cleared, raised to each matrix's largest finite
// magnitude, and then converted.
#include "cuda/quantize/global_scale.hpp"
#include "cuda/quantize/grid.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kRunLength = 8;
constexpr int kTeam = 8;
constexpr int kRunsEach = 8;  // few blocks, because each ends in an atomic on one address
constexpr int kPatchColumns = kRunLength * kTeam * kRunsEach;

struct Search {
  plan::View x;
  plan::View scales;
  PatchGrid<kTeam> grid;
};

template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    search_kernel(const __grid_constant__ Search search) {
  const Seat seat = search.grid.seat();
  ptx::wait_for_previous_kernel();
  Run<Input, kRunLength> inputs[kRunsEach];
#pragma unroll
  for (int run = 0; run < kRunsEach; ++run) {
    const uint32_t column =
        seat.patch_column * kPatchColumns + (run * kTeam + seat.member) * kRunLength;
    inputs[run].load(search.x, {seat.matrix, seat.has_patch ? seat.patch_row : kNoRow, column});
  }
  uint32_t largest = 0;
#pragma unroll
  for (const auto& input : inputs) {
    float values[kRunLength];
    input.unpack(values);
#pragma unroll
    for (const float value : values) largest = max(largest, formats::finite_magnitude_bits(value));
  }
  largest = team_max<kPatchThreads>(largest);
  if (threadIdx.x == 0 && seat.has_patch) {
    atomicMax(search.scales.at<uint32_t>(0, 0, seat.matrix), largest);
  }
}

template <bool kClear>
__global__ void __launch_bounds__(kPatchThreads) update_kernel(const plan::View scales) {
  const uint32_t matrix = blockIdx.x * kPatchThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (matrix >= scales.columns) return;
  float& scale = *scales.at<float>(0, 0, matrix);
  scale = kClear ? 0 : formats::Nvfp4::default_global_scale(scale);
}

}  // namespace

void find_global_scale(const DeviceScope& scope, const plan::View& x, const plan::View& scales) {
  if (scales.empty()) return;
  const LaunchShape one_thread_each{dim3(ceil_div(scales.columns, kPatchThreads)), kPatchThreads};
  launch(scope, update_kernel<true>, one_thread_each, scales);
  if (!x.empty()) {
    const Search search{x, scales, {x.matrices, x.rows, ceil_div(x.columns, kPatchColumns)}};
    plan::visit_float(x.dtype, [&]<class Input>(Input) {
      launch(scope, search_kernel<Input>, search.grid.shape(), search);
    });
  }
  launch(scope, update_kernel<false>, one_thread_each, scales);
}

}  // namespace ragtile::gpu
