// One kernel for every format. Most bytes are written, so a vector is one 16-byte store of BF16,
// and a team fills whole cache lines.
#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kVectorLength = 8;
constexpr int kTeam = 16;
constexpr int kVectorsEach = 2;
constexpr int kPatchColumns = kVectorLength * kTeam * kVectorsEach;

struct Parameters {
  DequantizeProblem problem;
  PatchGrid<kTeam> grid;
};

template <class Format, class Output>
__global__ void __launch_bounds__(kPatchThreads)
    dequantize_kernel(const __grid_constant__ Parameters parameters) {
  using Codes = CodeVector<Format, kVectorLength>;
  const QuantizedView& q = parameters.problem.q;
  const ThreadCoordinate thread = parameters.grid.thread();
  const auto column_of = [&](int vector) {
    return thread.patch_column * kPatchColumns + (vector * kTeam + thread.member) * kVectorLength;
  };
  const auto codes_of = [&](int vector) {
    return Coordinate{thread.matrix, thread.patch_row,
                      column_of(vector) / Format::Element::kPerByte};
  };
  const auto scale_of = [&](int vector) {
    const uint32_t block_column = ::min(column_of(vector), q.columns - 1) / Format::kBlockColumns;
    return q.scale_at<Format>(thread.matrix, thread.patch_row / Format::kBlockRows, block_column);
  };
  if (blockIdx.x < kEarlyBlocks && thread.has_patch) {
    prefetch_global_scale(q);
    // One row asks for a shared scale, or all would queue at its line.
    const bool asks_for_scale =
        (q.scales.row_stride == 0 ? thread.patch_row : thread.patch_row % Format::kBlockRows) == 0;
#pragma unroll
    for (int vector = 0; vector < kVectorsEach; ++vector) {
      if (asks_for_scale) ptx::prefetch_to_l2(scale_of(vector));
      Codes::prefetch(q.data, codes_of(vector));
    }
  }
  ptx::griddepcontrol_wait();
  if (!thread.has_patch) return;

  const auto context = q.context<Format>(thread.matrix, thread.patch_row);
  Codes codes[kVectorsEach];
  typename Format::Scale scales[kVectorsEach];
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    scales[vector] = *scale_of(vector);
    codes[vector].load(q.data, codes_of(vector));
  }

#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    reorder_nibbles<Format>(codes[vector], q);
    float values[kVectorLength];
#pragma unroll
    for (int word = 0; word < Codes::kWords; ++word) {
      ptx::decode_word(typename Format::Element{}, codes[vector].words[word],
                       &values[word * kVectorLength / Codes::kWords]);
    }
    const float effective_scale = Format::effective_scale(scales[vector], context);
#pragma unroll
    for (float& value : values) value *= effective_scale;
    Vector<Output, kVectorLength> output;
    output.pack(values);
    output.store(parameters.problem.out, {thread.matrix, thread.patch_row, column_of(vector)});
  }
}

}  // namespace

void run(const DequantizeProblem& problem, Queue queue) {
  const View& out = problem.out;
  if (out.empty()) return;
  const DeviceScope scope(queue);
  const Parameters parameters{problem,
                              {out.matrices, out.rows, ceil_div(out.columns, kPatchColumns)}};
  visit_format_and_float(
      problem.q.format, out.dtype, [&]<class Format, class Output>(Format, Output) {
        launch(scope, dequantize_kernel<Format, Output>, parameters.grid.shape(), parameters);
      });
}

}  // namespace ragtile::gpu
