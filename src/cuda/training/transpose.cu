// Makes a transposed copy alone. A patch is staged in shared memory as BF16, and ldmatrix hands
// each thread whole runs of a column. So a column's amax takes two shuffles, and its codes go
// straight to memory.
#include "cuda/common/block_fp8.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/quantize/encoded_vector.cuh"
#include "cuda/training/patch_blocks.cuh"

namespace ragtile::gpu {
namespace {

using Half = formats::BFloat16;

constexpr int kChunkColumns = sizeof(uint4) / sizeof(Half);
constexpr int kChunks = kPatchSide / kChunkColumns;  // in a row
constexpr int kChunksEach = kChunks / kPatchWarps;   // a thread holds one column of each
constexpr int kColumnTeam = 4;                       // the lanes that share a column
constexpr int kRunRows = 16;                         // their codes are one store
constexpr int kRuns = kPatchSide / (kColumnTeam * kRunRows);

// What one ldmatrix gives a thread. Encoding no more at once saves registers.
constexpr int kPieceRows = sizeof(uint4) / sizeof(Half);
constexpr int kPieces = kRunRows / kPieceRows;
using Piece = Vector<Half, kPieceRows>;

class Staged {
 public:
  // The eight rows of a matrix of ldmatrix, two from each of four runs, lie in different banks.
  __device__ __forceinline__ uint4& at(uint32_t row, uint32_t chunk) {
    return chunks_[row][chunk ^ (row / kRunRows % kColumnTeam * 2 + row % 2)];
  }

  // Lane i gets a piece of run i % 4 of the chunk's column i / 4. Run 0's starts at `first_row`.
  __device__ __forceinline__ Piece read(int first_row, int chunk) {
    const int lane = ptx::lane();
    const uint32_t address =
        ptx::shared_address(&at(lane % 8 / 2 * kRunRows + lane / 8 * 2 + lane % 2, chunk));
    const uint4 words = ptx::ldmatrix_x4_trans(address + first_row * sizeof chunks_[0]);
    return {{words.x, words.y, words.z, words.w}};
  }

 private:
  uint4 chunks_[kPatchSide][kChunks];
};

// A stager's `start` may begin to copy a patch, and its `finish` completes the thread's part. What
// lies outside the matrix or the band is zeros.
class CopyingStager {
  static constexpr int kRowsEach = kPatchSide * kChunks / kPatchThreads;

 public:
  using Problem = PlainTranspose;
  static constexpr int kPatchesEach = 4;
  static constexpr int kBlocksPerSm = 4;
  // A gather reads each token many times. Going down the columns, it finds them in the L2.
  using Blocks = PatchBlocks<kPatchesEach, true>;

  __device__ CopyingStager(const Problem& problem, const Band& band, Staged& staged)
      : x_(problem.x), staged_(staged), rows_(band.rows - first_row()) {
    const int own = threadIdx.x % kRowsEach;
    source_ = own < rows_ ? problem.source_of(band.row + first_row() + own) : 0;
  }

  __device__ __forceinline__ void start(const Patch& patch) const {
    const int chunk = threadIdx.x % kChunks;
    const int column = patch.column + chunk * kChunkColumns;
    const int bytes = max(min(x_.columns - column, kChunkColumns), 0) * sizeof(Half);
    const Half* const top = x_.with_dense_rows().at<Half>(0, 0, bytes > 0 ? column : 0);
    const auto stride = static_cast<uint32_t>(x_.row_stride);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const uint64_t source = __shfl_sync(kAllLanes, source_, i, kRowsEach);
      ptx::cp_async_partial(ptx::shared_address(&staged_.at(first_row() + i, chunk)),
                            top + source * stride, i < rows_ ? bytes : 0);
    }
  }

  __device__ __forceinline__ void finish(const Patch&) const { ptx::cp_async_wait_all(); }

 private:
  static __device__ int first_row() { return threadIdx.x / kChunks * kRowsEach; }

  const View& x_;
  Staged& staged_;
  int rows_;
  uint32_t source_;  // the lanes that copy the same rows keep one row's each
};

template <class Format>
class DecodingStager {
  static constexpr int kVectorLength = 2 * kChunkColumns;
  static constexpr int kVectorsAcross = kPatchSide / kVectorLength;
  static constexpr int kRowsAtOnce = kPatchThreads / kVectorsAcross;
  static constexpr int kVectorsEach = kPatchSide / kRowsAtOnce;

 public:
  using Problem = Requantize;
  static constexpr int kPatchesEach = 1;
  static constexpr int kBlocksPerSm = 4;
  using Blocks = PatchBlocks<>;

  __device__ DecodingStager(const Problem& problem, const Band&, Staged& staged)
      : problem_(problem), staged_(staged) {}

  __device__ __forceinline__ void start(const Patch& patch) {
#pragma unroll
    for (int vector = 0; vector < kVectorsEach; ++vector) {
      if (row_of(vector) >= patch.band.rows) continue;
      const uint32_t source = problem_.source_of(patch.band.row + row_of(vector));
      contexts_[vector] = problem_.x.context<Format>(patch.matrix, source);
      encoded_[vector].load(problem_.x, {static_cast<uint32_t>(patch.matrix), source,
                                         static_cast<uint32_t>(patch.column + column())});
    }
  }

  __device__ __forceinline__ void finish(const Patch& patch) {
    const int inside = problem_.x.columns - patch.column - column();
#pragma unroll
    for (int vector = 0; vector < kVectorsEach; ++vector) {
      float values[kVectorLength] = {};
      if (row_of(vector) < patch.band.rows)
        encoded_[vector].decode(problem_.x, contexts_[vector], values);
      if (inside < kVectorLength) {  // a row may end in half a byte, whose other half means nothing
#pragma unroll
        for (int i = 0; i < kVectorLength; ++i) values[i] = i < inside ? values[i] : 0;
      }
      Vector<Half, kVectorLength> halves;
      halves.pack(values);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        staged_.at(row_of(vector), column() / kChunkColumns + i) =
            reinterpret_cast<const uint4*>(halves.words)[i];
      }
    }
  }

 private:
  static __device__ int column() { return threadIdx.x % kVectorsAcross * kVectorLength; }
  static __device__ int row_of(int vector) {
    return vector * kRowsAtOnce + threadIdx.x / kVectorsAcross;
  }

  const Problem& problem_;
  Staged& staged_;
  EncodedVector<Format, kVectorLength> encoded_[kVectorsEach];
  formats::ScaleContext contexts_[kVectorsEach];
};

// A thread's runs of its columns.
class Columns {
 public:
  // The whole block calls it, and it ends in a barrier, after which `staged` is free.
  __device__ __forceinline__ Columns(Staged& staged, int warp, bool share_scale)
      : first_chunk_(warp * kChunksEach) {
#pragma unroll
    for (int own = 0; own < kChunksEach; ++own) {
#pragma unroll
      for (int i = 0; i < kRuns * kPieces; ++i) {
        const int first_row = i / kPieces * kColumnTeam * kRunRows + i % kPieces * kPieceRows;
        pieces_[own][i] = staged.read(first_row, first_chunk_ + own);
        amax_[own] = max(amax_[own], pieces_[own][i].amax_bits());
      }
    }
    if (share_scale) {
      amax_[0] = amax_[1] = team_max<kPatchThreads>(max(amax_[0], amax_[1]));
    } else {
      for (uint32_t& amax : amax_) amax = team_max<kColumnTeam>(amax);
      __syncthreads();
    }
  }

  __device__ __forceinline__ void write(const BlockFp8View& out, int rows) const {
    const uint32_t member = ptx::lane() % kColumnTeam;
#pragma unroll
    for (int own = 0; own < kChunksEach; ++own) {
      const uint32_t column = (first_chunk_ + own) * kChunkColumns + ptx::lane() / kColumnTeam;
      const BlockEncoder encoder(float_of(amax_[own]));
      if (member == 0 && column < out.scales.rows)
        *out.scales.at<formats::Float32>(0, column, 0) = encoder.scale();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Vector<uint8_t, kRunRows> codes;
        if (run * kColumnTeam * kRunRows < rows)
          codes = encode(encoder, &pieces_[own][run * kPieces]);
        codes.store(out.data.with_dense_rows(),
                    {0, column, (run * kColumnTeam + member) * kRunRows});
      }
    }
  }

 private:
  static __device__ __forceinline__ Vector<uint8_t, kRunRows> encode(const BlockEncoder& encoder,
                                                                     const Piece* run) {
    Vector<uint8_t, kRunRows> codes;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float values[kPieceRows];
      run[i].unpack(values);
      const auto [low, high] = encoder.encode(values).words;
      codes.words[2 * i] = low;
      codes.words[2 * i + 1] = high;
    }
    return codes;
  }

  int first_chunk_;
  Piece pieces_[kChunksEach][kRuns * kPieces];
  uint32_t amax_[kChunksEach] = {};
};

template <class Stager>
struct Parameters {
  typename Stager::Problem problem;
  typename Stager::Blocks blocks;
};

template <class Stager>
__global__ void __launch_bounds__(kPatchThreads, on_hopper(Stager::kBlocksPerSm))
    transpose_kernel(const __grid_constant__ Parameters<Stager> parameters) {
  extern __shared__ Staged staged[];
  const auto& problem = parameters.problem;
  ptx::griddepcontrol_wait();
  if (!parameters.blocks.has_patch()) return;
  Patch patch = parameters.blocks.first(problem.patches);
  if (patch.band.columns == 0) return;
  const int warp = own_warp();
  Stager stager(problem, patch.band, *staged);
  stager.start(patch);
#pragma unroll 1
  for (int left = Stager::kPatchesEach - 1;; --left) {
    stager.finish(patch);
    __syncthreads();
    const Columns columns(*staged, warp, problem.out.is_128x128);
    const Patch next = patch.moved_right(kPatchSide);
    const bool goes_on = left > 0 && next.column < problem.patches.columns;
    if (goes_on) stager.start(next);
    columns.write(patch.in_transposed(problem.out), patch.band.rows);
    if (!goes_on) return;
    patch = next;
  }
}

template <class Stager>
void launch_transpose(const typename Stager::Problem& problem, Queue queue) {
  const Parameters<Stager> parameters{problem, typename Stager::Blocks(problem.patches)};
  launch(DeviceScope(queue), transpose_kernel<Stager>, parameters.blocks.shape(sizeof(Staged)),
         parameters);
}

}  // namespace

void run(const PlainTranspose& problem, Queue queue) {
  launch_transpose<CopyingStager>(problem, queue);
}

void run(const Requantize& problem, Queue queue) {
  visit_format(problem.x.format, [&]<class Format>(Format) {
    launch_transpose<DecodingStager<Format>>(problem, queue);
  });
}

}  // namespace ragtile::gpu
