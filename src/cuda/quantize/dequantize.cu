// One kernel for every format. Most bytes are written, so a vector is one 16-byte store of BF16,
// and a team fills whole cache lines.
#include "cuda/common/grid.cuh"
#include "cuda/quantize/encoded_vector.cuh"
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
  using Encoded = EncodedVector<Format, kVectorLength>;
  const QuantizedView& q = parameters.problem.q;
  const ThreadCoordinate thread = parameters.grid.thread();
  const auto first_of = [&](int vector) {
    return Coordinate{
        thread.matrix, thread.patch_row,
        thread.patch_column * kPatchColumns + (vector * kTeam + thread.member) * kVectorLength};
  };
  if (blockIdx.x < kEarlyBlocks && thread.has_patch) {
    prefetch_global_scale(q);
#pragma unroll
    for (int vector = 0; vector < kVectorsEach; ++vector) Encoded::prefetch(q, first_of(vector));
  }
  ptx::griddepcontrol_wait();
  if (!thread.has_patch) return;

  const auto context = q.context<Format>(thread.matrix, thread.patch_row);
  Encoded encoded[kVectorsEach];
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) encoded[vector].load(q, first_of(vector));

#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    float values[kVectorLength];
    encoded[vector].decode(q, context, values);
#pragma unroll
    for (float& value : values) value = formats::saturated<Output>(value);
    Vector<Output, kVectorLength> output;
    output.pack(values);
    output.store(parameters.problem.out, first_of(vector));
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
