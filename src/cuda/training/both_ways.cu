// A thread block quantizes a patch of 128 by 128 along its rows and along its columns, both from
// the same registers. A warp holds 16 rows, and each of its lanes four columns of them.
#include "cuda/common/block_fp8.cuh"
#include "cuda/common/grid.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kSide = kBlockK;
constexpr int kWarps = kPatchThreads / kWarpThreads;
constexpr int kRowsEach = kSide / kWarps;
constexpr int kColumnsEach = kSide / kWarpThreads;

// What concerns a column is kept in the order of lanes, so that a warp uses every bank.
struct Shared {
  uint32_t row_amax[kSide];
  uint32_t column_amax[kWarps][kSide];
  BlockEncoder encoders[2 * kSide];  // of the rows, then of the columns
  Vector<uint8_t, kRowsEach> transposed[kSide][kWarps];

  static __device__ int place_of_column(int own) { return own * kWarpThreads + ptx::lane(); }
  static __device__ int column_at(int place) {
    return place % kWarpThreads * kColumnsEach + place / kWarpThreads;
  }
  __device__ Vector<uint8_t, kRowsEach>& codes_of(int column, int warp) {
    return transposed[column][warp ^ column / kColumnsEach % kWarps];
  }
};

template <class Input>
class PatchQuantizer {
 public:
  __device__ PatchQuantizer(const BothWaysProblem& problem, const Patch& patch, Shared& shared)
      : problem_(problem),
        patch_(patch),
        shared_(shared),
        warp_(ptx::uniform(static_cast<int>(threadIdx.x / kWarpThreads))),
        has_rows_(warp_ * kRowsEach < patch.band.rows) {}

  __device__ __forceinline__ void run() {
    values_.load(problem_.input(patch_), first());
    if (problem_.straight.data.present() && !problem_.straight.is_128x128) find_row_amax();
    const uint32_t amax = team_max<kPatchThreads>(find_column_amax());  // has a barrier
    choose_scale(amax);
    __syncthreads();
    if (problem_.transposed.data.present()) encode_columns();
    if (problem_.straight.data.present() && has_rows_) write_rows();
    if (!problem_.transposed.data.present()) return;
    __syncthreads();
    write_columns();
  }

 private:
  [[nodiscard]] __device__ Coordinate first() const {
    return {0, static_cast<uint32_t>(warp_ * kRowsEach),
            static_cast<uint32_t>(ptx::laneid() * kColumnsEach)};
  }

  __device__ __forceinline__ void find_row_amax() {
    uint32_t kept = 0;
    if (has_rows_) {
#pragma unroll
      for (int row = 0; row < kRowsEach; ++row) {
        const uint32_t amax = __reduce_max_sync(kAllLanes, values_.rows[row].amax_bits());
        if (ptx::lane() == row) kept = amax;
      }
    }
    if (ptx::lane() < kRowsEach) shared_.row_amax[first().row + ptx::lane()] = kept;
  }

  // Returns the largest of all the thread's values.
  __device__ __forceinline__ uint32_t find_column_amax() {
    Vector<Input, kColumnsEach> amax = values_.rows[0];
#pragma unroll
    for (int row = 1; row < kRowsEach; ++row) {
#pragma unroll
      for (int i = 0; i < amax.kWords; ++i) {
        amax.words[i] = ptx::max_abs<Input>(amax.words[i], values_.rows[row].words[i]);
      }
    }
    float numbers[kColumnsEach];
    amax.unpack(numbers);
#pragma unroll
    for (int own = 0; own < kColumnsEach; ++own) {
      shared_.column_amax[warp_][Shared::place_of_column(own)] = magnitude_bits(numbers[own]);
    }
    return amax.amax_bits();
  }

  // There are as many threads as rows and columns, so each division is done once.
  __device__ __forceinline__ void choose_scale(uint32_t patch_amax) {
    const int place = static_cast<int>(threadIdx.x % kSide);
    const auto choose = [&](const BlockFp8View& out, int row, uint32_t own_amax) {
      const BlockEncoder encoder(float_of(out.is_128x128 ? patch_amax : own_amax),
                                 problem_.pow2_scales);
      shared_.encoders[threadIdx.x] = encoder;
      if (row < out.scales.rows) *out.scales.at<formats::Float32>(0, row, 0) = encoder.scale();
    };
    if (threadIdx.x < kSide) {
      if (!problem_.straight.data.present()) return;
      choose(problem_.straight_output(patch_), place, shared_.row_amax[place]);
    } else if (problem_.transposed.data.present()) {
      uint32_t amax = 0;
#pragma unroll
      for (const auto& by_warp : shared_.column_amax) amax = max(amax, by_warp[place]);
      choose(problem_.transposed_output(patch_), Shared::column_at(place), amax);
    }
  }

  __device__ __forceinline__ void write_rows() const {
    VectorStack<uint8_t, kColumnsEach, kRowsEach> codes;
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      float numbers[kColumnsEach];
      values_.rows[row].unpack(numbers);
      codes.rows[row] = shared_.encoders[warp_ * kRowsEach + row].encode(numbers);
    }
    codes.store(problem_.straight_output(patch_).data.with_dense_rows(), first());
  }

  __device__ __forceinline__ void encode_columns() const {
#pragma unroll
    for (int own = 0; own < kColumnsEach; ++own) {
      Vector<uint8_t, kRowsEach> codes;
      if (has_rows_) {
        float column[kRowsEach];
#pragma unroll
        for (int row = 0; row < kRowsEach; ++row) {
          float numbers[kColumnsEach];
          values_.rows[row].unpack(numbers);
          column[row] = numbers[own];
        }
        codes = shared_.encoders[kSide + Shared::place_of_column(own)].encode(column);
      }
      shared_.codes_of(first().column + own, warp_) = codes;
    }
  }

  // Neighbouring lanes take the codes of one column, to write whole lines.
  __device__ __forceinline__ void write_columns() const {
    const uint32_t first_column = threadIdx.x / kWarps * kColumnsEach;
    const uint32_t warp = threadIdx.x % kWarps;
    VectorStack<uint8_t, kRowsEach, kColumnsEach> codes;
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) codes.rows[i] = shared_.codes_of(first_column + i, warp);
    codes.store(problem_.transposed_output(patch_).data.with_dense_rows(),
                {0, first_column, warp * kRowsEach});
  }

  const BothWaysProblem& problem_;
  const Patch& patch_;
  Shared& shared_;
  int warp_;
  bool has_rows_;
  VectorStack<Input, kColumnsEach, kRowsEach> values_;
};

struct WarpSearch {
  static constexpr int kWays = kWarpThreads;

  template <class Test>
  __device__ int last(Test test) const {
    return floor_log2(__ballot_sync(kAllLanes, test(ptx::lane())));
  }
};

// In uniform registers, since the others are all needed.
__device__ __forceinline__ Band find_band(const Groups& groups, int32_t k_block) {
  const Band band = band_of(groups, k_block, WarpSearch{});
  return {k_block, ptx::uniform(band.row), ptx::uniform(band.rows), ptx::uniform(band.column),
          ptx::uniform(band.columns)};
}

struct Parameters {
  BothWaysProblem problem;
  PatchGrid<kPatchThreads> grid;
};

// The other types need more registers, so the compiler chooses.
template <class Input>
constexpr int kBlocksPerSm = std::is_same_v<Input, formats::BFloat16> ? 4 : 0;

template <class Input>
__global__ void __launch_bounds__(kPatchThreads, kBlocksPerSm<Input>)
    both_ways_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ uint4 shared[];
  const BothWaysProblem& problem = parameters.problem;
  const ThreadCoordinate thread = parameters.grid.thread();
  ptx::griddepcontrol_wait();
  if (!thread.has_patch) return;
  const Patch patch{static_cast<int32_t>(thread.matrix),
                    find_band(problem.groups, thread.patch_row),
                    static_cast<int32_t>(thread.patch_column) * kSide};
  PatchQuantizer<Input>(problem, patch, reinterpret_cast<Shared&>(shared[0])).run();
}

}  // namespace

void run(const BothWaysProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  const Parameters parameters{problem,
                              {problem.x.matrices, problem.bands(), problem.patches_across()}};
  visit_float(problem.x.dtype, [&]<class Input>(Input) {
    LaunchShape shape = parameters.grid.shape();
    shape.shared_bytes = sizeof(Shared);
    launch(scope, both_ways_kernel<Input>, shape, parameters);
  });
}

}  // namespace ragtile::gpu
