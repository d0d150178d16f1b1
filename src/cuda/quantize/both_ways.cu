// A thread block reads a patch of 128 by 128 into shared memory, and quantizes it from there along
// its rows and along its columns.
#include "cuda/quantize/block_fp8.cuh"
#include "cuda/quantize/grid.cuh"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kSide = plan::kSliceDepth;
constexpr int kRunLength = 16;
constexpr int kRunsAcross = kSide / kRunLength;
constexpr int kRowsAtOnce = kPatchThreads / kRunsAcross;
constexpr int kRunsEach = kSide / kRowsAtOnce;

__device__ __forceinline__ Place place_of(int run) {
  return {0, threadIdx.x / kRunsAcross + run * kRowsAtOnce, threadIdx.x % kRunsAcross * kRunLength};
}

template <class Input>
class SharedPatch {
  using Bits = std::conditional_t<sizeof(Input) == 2, uint16_t, uint32_t>;
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Bits);
  static constexpr int kPerVector = sizeof(uint4) / sizeof(Bits);

 public:
  using Piece = Run<Input, kRunLength>;

  __device__ __forceinline__ void write(Place place, const Piece& piece) {
    copy(at(place.row, place.column), piece.words);
  }

  [[nodiscard]] __device__ __forceinline__ Piece read(Place place) {
    Piece piece;
    copy(piece.words, at(place.row, place.column));
    return piece;
  }

  [[nodiscard]] __device__ __forceinline__ Piece read_transposed(Place place) {
    const Bits* source = at(place.column, place.row);
    Piece piece;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      piece.words[i / kPerWord] |= uint32_t{source[i * kSide]} << i % kPerWord * 16;
    }
    return piece;
  }

 private:
  static __device__ __forceinline__ void copy(void* to, const void* from) {
#pragma unroll
    for (int i = 0; i < kRunLength / kPerVector; ++i) {
      static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
    }
  }

  // A warp reads eight rows that are a run apart. Shifting each by a vector spreads their banks.
  __device__ Bits* at(uint32_t row, uint32_t column) {
    return &elements_[row * kSide + row / kRunLength * kPerVector + column];
  }

  alignas(uint4) Bits elements_[kSide * kSide + kRunsAcross * kPerVector];
};

template <class Read>
__device__ __forceinline__ void quantize_patch(Read read, uint32_t patch_largest,
                                               const plan::BlockFp8View& out, bool pow2_scales) {
  if (!out.data.present()) return;
#pragma unroll 1
  for (int run = 0; run < kRunsEach; ++run) {
    const Place place = place_of(run);
    const auto piece = read(place);
    const float largest =
        float_of(out.squares ? patch_largest : team_max<kRunsAcross>(piece.largest_magnitude()));
    float values[kRunLength];
    piece.unpack(values);
    const auto [scale, codes] = to_block_fp8(values, largest, pow2_scales);
    if (place.column == 0 && place.row < out.scales.rows) {
      *out.scales.at<formats::Float32>(0, place.row, 0) = scale;
    }
    codes.store(out.data.with_dense_rows(), place);
  }
}

struct Parameters {
  plan::BothWaysProblem problem;
  PatchGrid<kPatchThreads> grid;
};

template <class Input>
__global__ void __launch_bounds__(kPatchThreads)
    both_ways_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ uint4 shared[];
  const plan::BothWaysProblem& problem = parameters.problem;
  const Seat seat = parameters.grid.seat();
  ptx::wait_for_previous_kernel();
  if (!seat.has_patch) return;
  const plan::Patch patch{static_cast<int32_t>(seat.matrix),
                          plan::band_of(problem.groups, seat.patch_row),
                          static_cast<int32_t>(seat.patch_column) * kSide};
  Run<Input, kRunLength> pieces[kRunsEach];
#pragma unroll
  for (int run = 0; run < kRunsEach; ++run) pieces[run].load(problem.input(patch), place_of(run));

  auto& values = reinterpret_cast<SharedPatch<Input>&>(shared[0]);
  uint32_t largest = 0;
#pragma unroll
  for (int run = 0; run < kRunsEach; ++run) {
    values.write(place_of(run), pieces[run]);
    largest = max(largest, pieces[run].largest_magnitude());
  }
  largest = team_max<kPatchThreads>(largest);  // its barrier also completes the patch

  quantize_patch([&](Place place) { return values.read(place); }, largest,
                 problem.straight_output(patch), problem.pow2_scales);
  quantize_patch([&](Place place) { return values.read_transposed(place); }, largest,
                 problem.transposed_output(patch), problem.pow2_scales);
}

}  // namespace

void run(const plan::BothWaysProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const Parameters parameters{problem,
                              {problem.x.matrices, problem.bands(), problem.patches_across()}};
  plan::visit_float(problem.x.dtype, [&]<class Input>(Input) {
    LaunchShape shape = parameters.grid.shape();
    shape.shared_bytes = sizeof(SharedPatch<Input>);
    launch(scope, both_ways_kernel<Input>, shape, parameters);
  });
}

}  // namespace ragtile::gpu
