// One kernel for every format. Most bytes are written, so a run is one 16-byte store of BF16, and a
// team fills whole cache lines.
#include "cuda/quantize/grid.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kRunLength = 8;
constexpr int kTeam = 16;
constexpr int kRunsEach = 2;
constexpr int kPatchColumns = kRunLength * kTeam * kRunsEach;

struct Parameters {
  plan::DequantizeProblem problem;
  PatchGrid<kTeam> grid;
};

template <class Format, class Output>
__global__ void __launch_bounds__(kPatchThreads)
    dequantize_kernel(const __grid_constant__ Parameters parameters) {
  using Codes = CodeRun<Format, kRunLength>;
  const plan::QuantizedView& q = parameters.problem.q;
  const Seat seat = parameters.grid.seat();
  const auto column_of = [&](int run) {
    return seat.patch_column * kPatchColumns + (run * kTeam + seat.member) * kRunLength;
  };
  const auto codes_of = [&](int run) {
    return Place{seat.matrix, seat.patch_row, column_of(run) / Format::Element::kPerByte};
  };
  const auto scale_of = [&](int run) {
    const uint32_t block_column = min(column_of(run), q.columns - 1) / Format::kBlockColumns;
    return q.scale_at<Format>(seat.matrix, seat.patch_row / Format::kBlockRows, block_column);
  };
  if (blockIdx.x < kEarlyBlocks && seat.has_patch) {
    prefetch_global_scale(q);
#pragma unroll
    for (int run = 0; run < kRunsEach; ++run) {
      // One row asks for a shared scale, or all would queue at its line.
      if (seat.patch_row % Format::kBlockRows == 0) ptx::prefetch_to_l2(scale_of(run));
      Codes::prefetch(q.data, codes_of(run));
    }
  }
  ptx::wait_for_previous_kernel();
  if (!seat.has_patch) return;

  const auto context = q.context<Format>(seat.matrix);
  Codes codes[kRunsEach];
  typename Format::Scale scales[kRunsEach];
#pragma unroll
  for (int run = 0; run < kRunsEach; ++run) {
    scales[run] = *scale_of(run);
    codes[run].load(q.data, codes_of(run));
  }

#pragma unroll
  for (int run = 0; run < kRunsEach; ++run) {
    reorder_nibbles<Format>(codes[run], q);
    float values[kRunLength];
#pragma unroll
    for (int word = 0; word < Codes::kWords; ++word) {
      ptx::decode_word(typename Format::Element{}, codes[run].words[word],
                       &values[word * kRunLength / Codes::kWords]);
    }
    const float step = Format::step(scales[run], context);
#pragma unroll
    for (float& value : values) value *= step;
    Run<Output, kRunLength> output;
    output.pack(values);
    output.store(parameters.problem.out, {seat.matrix, seat.patch_row, column_of(run)});
  }
}

}  // namespace

void run(const plan::DequantizeProblem& problem, Queue queue) {
  const plan::View& out = problem.out;
  if (out.empty()) return;
  const DeviceScope scope(queue);
  const Parameters parameters{problem,
                              {out.matrices, out.rows, ceil_div(out.columns, kPatchColumns)}};
  plan::visit_format_and_float(
      problem.q.format, out.dtype, [&]<class Format, class Output>(Format, Output) {
        launch(scope, dequantize_kernel<Format, Output>, parameters.grid.shape(), parameters);
      });
}

}  // namespace ragtile::gpu
