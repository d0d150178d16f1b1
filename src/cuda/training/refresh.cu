// A thread block takes one strip. Nearly always it only reads a sample, so the rare work of
// quantizing gets no grid of its own, which would take longer to launch than the sample to read.
#include "cuda/training/patch_quantizer.cuh"

namespace ragtile::gpu {
namespace {

// The whole block gets the result.
template <class Input>
__device__ __forceinline__ uint32_t fingerprint_of(const Refresh& problem,
                                                   const Refresh::Strip& strip) {
  using Piece = Vector<Input, Refresh::kPieceLength>;
  constexpr int kInFlight = 64 / Piece::kWords;
  const View& x = problem.quantize.x;
  uint32_t sum = 0;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < strip.sampled_pieces();
       first += kInFlight * kPatchThreads) {
    Piece pieces[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = first + i * kPatchThreads;
      const auto [row, column] = strip.sampled_piece(index);
      if (index < strip.sampled_pieces())
        pieces[i].load(x, {static_cast<uint32_t>(strip.matrix), row, column});
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int word = 0; word < Piece::kWords; ++word)
        sum += Refresh::term(pieces[i].words[word], first + i * kPatchThreads, word);
    }
  }
  __shared__ uint32_t by_warp[kPatchWarps];
  by_warp[threadIdx.x / kWarpThreads] = __reduce_add_sync(kAllLanes, sum);
  __syncthreads();
  return __reduce_add_sync(kAllLanes, ptx::lane() < kPatchWarps ? by_warp[ptx::lane()] : 0);
}

template <class Input>
__device__ __forceinline__ void quantize_patch(const Refresh& problem, const Patch& patch) {
  extern __shared__ PatchShared shared[];
  const int warp = own_warp();
  PatchValues<Input> values;
  values.load(patch.of(problem.quantize.x), first_held(warp));
#pragma unroll
  for (auto& row : values.rows) {
    float numbers[kColumnsEach];
    row.unpack(numbers);
#pragma unroll
    for (float& number : numbers) number = problem.rounded(number);
    row.pack(numbers);
  }
  PatchQuantizer<Input>(values, problem.quantize.copies, patch, *shared, warp).run();
}

template <class Input>
__global__ void __launch_bounds__(kPatchThreads, 1)
    refresh_kernel(const __grid_constant__ Refresh problem) {
  const Refresh::Strip strip = problem.strip(static_cast<int32_t>(blockIdx.x));
  const Patches& patches = problem.quantize.patches;
  ptx::griddepcontrol_wait();
  const uint32_t before = problem.fingerprints[blockIdx.x];
  const uint32_t now = fingerprint_of<Input>(problem, strip);
  if (!__syncthreads_or(now != before)) return;
#pragma unroll 1
  for (uint32_t row = 0; row < strip.rows && !problem.only_records; row += kPatchSide) {
    const auto band = static_cast<int32_t>((strip.first_row + row) / kPatchSide);
#pragma unroll 1
    for (int32_t column = 0; column < patches.columns; column += kPatchSide)
      quantize_patch<Input>(problem, {strip.matrix, patches.band(band, WarpSearch{}), column});
  }
  // Last, so that a call on another stream either finds the copies done or makes them too.
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) problem.fingerprints[blockIdx.x] = now;
}

}  // namespace

void run(const Refresh& problem, Queue queue) {
  require(!problem.reads_all, "a GPU takes fingerprints only of samples");
  const LaunchShape shape{dim3(problem.strips()), kPatchThreads, sizeof(PatchShared)};
  visit_float(problem.quantize.x.dtype, [&]<class Input>(Input) {
    launch(DeviceScope(queue), refresh_kernel<Input>, shape, problem);
  });
}

}  // namespace ragtile::gpu
