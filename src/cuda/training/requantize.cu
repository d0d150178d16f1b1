// Transposes what is already quantized. Codes are read best in long vectors, so a patch is
// decoded into shared memory, where each thread finds its own part.
#include "cuda/quantize/encoded_vector.cuh"
#include "cuda/training/patch_quantizer.cuh"

namespace ragtile::gpu {
namespace {

using Half = formats::BFloat16;

constexpr int kVectorLength = 16;
constexpr int kVectorsAcross = kPatchSide / kVectorLength;
constexpr int kRowsAtOnce = kWarpThreads / kVectorsAcross;
constexpr int kVectorsEach = kRowsEach / kRowsAtOnce;

union Shared {
  alignas(16) Half decoded[kPatchSide][kPatchSide];
  PatchShared quantizer;
};

struct Parameters {
  Requantize problem;
  PatchBlocks<> blocks;
};

// Each warp decodes the rows that it will hold.
template <class Format>
__device__ __forceinline__ void decode(const Requantize& problem, const Patch& patch, int warp,
                                       Shared& shared) {
  const int column = ptx::lane() % kVectorsAcross * kVectorLength;
  const auto row_of = [&](int vector) {
    return warp * kRowsEach + vector * kRowsAtOnce + ptx::lane() / kVectorsAcross;
  };
  EncodedVector<Format, kVectorLength> encoded[kVectorsEach];
  formats::ScaleContext contexts[kVectorsEach];
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    if (row_of(vector) >= patch.band.rows) continue;
    const uint32_t source = problem.source_of(patch.band.row + row_of(vector));
    contexts[vector] = problem.x.context<Format>(patch.matrix, source);
    encoded[vector].load(problem.x, {static_cast<uint32_t>(patch.matrix), source,
                                     static_cast<uint32_t>(patch.column + column)});
  }
  const int inside = problem.x.columns - patch.column - column;
#pragma unroll
  for (int vector = 0; vector < kVectorsEach; ++vector) {
    float values[kVectorLength] = {};
    if (row_of(vector) < patch.band.rows)
      encoded[vector].decode(problem.x, contexts[vector], values);
    if (inside < kVectorLength) {  // a row may end in half a byte, whose other half means nothing
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[i] = i < inside ? values[i] : 0;
    }
    Vector<Half, kVectorLength> halves;
    halves.pack(values);
    halves.store_whole(&shared.decoded[row_of(vector)][column]);
  }
  __syncwarp();
}

template <class Format>
__global__ void __launch_bounds__(kPatchThreads, 4)
    requantize_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ Shared shared[];
  const Requantize& problem = parameters.problem;
  ptx::griddepcontrol_wait();
  if (!parameters.blocks.has_patch()) return;
  const Patch patch = parameters.blocks.own(problem.patches);
  const int warp = own_warp();
  decode<Format>(problem, patch, warp, *shared);
  const Coordinate first = first_held(warp);
  PatchValues<Half> values;
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row)
    values.rows[row].load_whole(&shared->decoded[first.row + row][first.column]);
  __syncthreads();
  PatchQuantizer<Half, false>(values, problem.copies, patch, shared->quantizer, warp).run();
}

}  // namespace

void run(const Requantize& problem, Queue queue) {
  const Parameters parameters{problem, PatchBlocks<>(problem.patches)};
  visit_format(problem.x.format, [&]<class Format>(Format) {
    launch(DeviceScope(queue), requantize_kernel<Format>, parameters.blocks.shape(sizeof(Shared)),
           parameters);
  });
}

}  // namespace ragtile::gpu
