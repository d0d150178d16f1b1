// The split kernel for BF16 rows. The warps take steps along K in turn. Each loads and decodes its
// step by itself, gets the sums from the warp before it, adds its MMAs, and passes them on.
#pragma once

#include "cuda/gemm/decoders/to_bf16.cuh"
#include "cuda/gemm/sm90/split/tile.cuh"

namespace ragtile::gpu::sm90::split {

template <int kRows, class Format>
class Bf16Rows {
  using Decoder = gpu::Decoder<formats::BFloat16, Format>;

  static constexpr int kStepK = 256;
  static constexpr int kMmas = kStepK / Decoder::kMmaK;
  static constexpr int kStepBytes = formats::bytes_of<Format>(kStepK);
  static constexpr int kRowStepBytes = kStepK * sizeof(formats::BFloat16);
  static constexpr int kRowGroups = kRows / ptx::kMmaN;

  using ScaleLoader = streaming::ScaleLoader<Decoder, kStepK, kColumns>;
  using RowScales = StagedScales<Decoder, kStepK>;

  // The rows follow it.
  struct Storage {
    Box<kColumns> weights[kWarpgroupWarps][kStepBytes / kSharedRowBytes];
    RowScales scales[kWarpgroupWarps][kColumns];
    float4 sums[kRowGroups][kWarpThreads];
    float squares[kMostPreparedBlocks];
  };

 public:
  // Decoding E4M3 takes the most registers.
  static constexpr int kBlocksPerSm =
      kRowGroups > 1 || std::same_as<typename Format::Element, formats::E4M3> ? 2 : 3;

  struct Parameters {
    explicit Parameters(const Problem& problem)
        : problem(problem),
          scale_loader(problem),
          steps(ceil_div(problem.weights.columns, kStepK)),
          k_blocks(steps * (kStepK / kBlockK)),
          row_bytes((problem.prepares_rows() ? steps : kWarpgroupWarps) * kRowStepBytes + 16) {}

    [[nodiscard]] int64_t shared_bytes() const {
      return sizeof(Storage) + int64_t{problem.out.rows} * row_bytes;
    }

    Problem problem;
    ScaleLoader scale_loader;
    int32_t steps;
    int32_t k_blocks;   // that the block prepares, if it does
    int32_t row_bytes;  // in shared memory, where the padding spreads the rows over the banks
  };

  __device__ Bf16Rows(const Parameters& parameters, void* shared)
      : parameters_(parameters),
        problem_(parameters.problem),
        storage_(*static_cast<Storage*>(shared)),
        warp_(own_warp()) {}

  __device__ __forceinline__ void prefetch() const {
    if constexpr (!HasNoScales<Decoder>) {
      using Records = gpu::Records<Format>;
      const uint32_t byte = threadIdx.x % 8 * 128;
      if (byte < Records::row_bytes(problem_.weights))
        ptx::prefetch_to_l2(
            Records::at(problem_.weights, 0, weight_row(problem_, threadIdx.x / 8), byte));
    }
  }

  __device__ __forceinline__ void start() {
    load_weights(warp_);
    load_rows(warp_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = weight_row(problem_, own_column(half));
      output_scales_[half] =
          problem_.weights.context<Format>(0, row).global_scale * Decoder::kShrunkBy;
      bias_[half] = load_bias(problem_, own_column(half), 0);
    }
  }

  [[nodiscard]] __device__ float* squares() const { return storage_.squares; }

  __device__ __forceinline__ void put(Coordinate at, const RowPiece& piece) const {
    if (at.row != kNoRow) piece.store_whole(row(at.row) + at.column * sizeof(formats::BFloat16));
  }

  __device__ __forceinline__ void finish() {
    if (problem_.prepares_rows()) __syncthreads();
#pragma unroll 1
    for (int step = warp_; step < parameters_.steps; step += kWarpgroupWarps) {
      uint4 weights[kMmas];
      decode_weights(step, weights);
      load_weights(step + kWarpgroupWarps);
      uint4 rows[kRowGroups][kMmas / 2];
      read_rows(step, rows);
      load_rows(step + kWarpgroupWarps);

      float4 sums[kRowGroups] = {};
      if (step > 0) {
        ptx::barrier_sync<2 * kWarpThreads>(turn_of(step));
#pragma unroll
        for (int i = 0; i < kRowGroups; ++i) sums[i] = storage_.sums[i][ptx::lane()];
      }
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
#pragma unroll
        for (int i = 0; i < kRowGroups; ++i) {
          const uint4 pair = rows[i][mma / 2];
          ptx::mma_bf16(&sums[i].x, weights[mma],
                        mma % 2 == 0 ? uint2{pair.x, pair.y} : uint2{pair.z, pair.w});
        }
      }
      if (step == parameters_.steps - 1) return store_sums(sums);
#pragma unroll
      for (int i = 0; i < kRowGroups; ++i) storage_.sums[i][ptx::lane()] = sums[i];
      ptx::barrier_arrive<2 * kWarpThreads>(turn_of(step + 1));
    }
  }

 private:
  static __device__ uint32_t own_column(int half) {
    return ptx::lane() / ptx::kRowLanes + half * 8;
  }
  static __device__ int turn_of(int step) { return 1 + step % kWarpgroupWarps; }

  [[nodiscard]] __device__ char* row(uint32_t number) const {
    return reinterpret_cast<char*>(&storage_ + 1) + number * parameters_.row_bytes;
  }

  __device__ __forceinline__ void load_weights(int step) {
    if (step >= parameters_.steps) return;
    const uint32_t lane = ptx::laneid();
    const uint32_t piece = lane % 8;
#pragma unroll
    for (int first = 0; first < kColumns; first += kWarpThreads / 8) {
      const uint32_t column = first + lane / 8;
      const uint32_t target =
          ptx::shared_address(storage_.weights[warp_]) + ptx::swizzled(column, piece);
#pragma unroll
      for (int box = 0; box < kStepBytes / kSharedRowBytes; ++box) {
        copy_piece(target + box * sizeof(Box<kColumns>), weights_of(problem_, column),
                   step * kStepBytes + box * kSharedRowBytes + piece * 16,
                   problem_.weights.data.columns);
      }
    }
    pending_ = parameters_.scale_loader.start(problem_, {chunk_, first_column(), step},
                                              storage_.scales[warp_]);
    if (step >= kWarpgroupWarps) {
      const int32_t ahead = (step - kWarpgroupWarps) * kStepBytes + problem_.early_bytes;
      prefetch_weights<kWarpThreads>(problem_, lane, ahead, ahead + kStepBytes);
    }
  }

  __device__ __forceinline__ void load_rows(int step) const {
    static_assert(kRowStepBytes == kWarpThreads * 16);
    if (step >= parameters_.steps || problem_.prepares_rows()) return;
    const int own = ptx::laneid() * 16;
#pragma unroll 2
    for (int number = 0; number < problem_.out.rows; ++number) {
      copy_piece(ptx::shared_address(row(number)) + warp_ * kRowStepBytes + own,
                 reinterpret_cast<const char*>(problem_.a.at<formats::BFloat16>(0, number, 0)),
                 step * kRowStepBytes + own, problem_.a.columns * 2);
    }
  }

  // These two bring a step to registers, which frees its memory for the warp's next.
  __device__ __forceinline__ void decode_weights(int step, uint4 (&weights)[kMmas]) const {
    ScaleLoader::finish(problem_, {chunk_, first_column(), step}, pending_, storage_.scales[warp_]);
    ptx::cp_async_wait_all();
    __syncwarp();
    const auto& boxes = storage_.weights[warp_];
    const auto matrices_at = [&](int mma) {
      return ptx::shared_address(&boxes[mma / 4]) +
             ptx::swizzled(ptx::lane() % kColumns, mma % 4 * 2 + ptx::lane() / kColumns);
    };
    const auto codes_at = [&](int half, int piece) {
      return *reinterpret_cast<const uint4*>(boxes[piece / 8].bytes +
                                             ptx::swizzled(own_column(half), piece % 8));
    };
    const RowScales scales[] = {storage_.scales[warp_][own_column(0)],
                                storage_.scales[warp_][own_column(1)]};
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      weights[mma] = decoder_.fragment(mma, matrices_at, codes_at,
                                       [&](int half) -> auto& { return scales[half]; });
      // Or the compiler would put off the decoding until the sums have come.
      ptx::keep_in_register(weights[mma]);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void read_rows(int step, uint4 (&rows)[kRowGroups][kMmas / 2]) const {
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      const uint32_t first =
          ptx::shared_address(row(min(i * ptx::kMmaN + ptx::lane() % 8, problem_.out.rows - 1))) +
          (problem_.prepares_rows() ? step : warp_) * kRowStepBytes + ptx::lane() / 8 * 16;
#pragma unroll
      for (int j = 0; j < kMmas / 2; ++j) rows[i][j] = ptx::ldmatrix_x4(first + j * 64);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_sums(const float4 (&sums)[kRowGroups]) const {
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      const float values[] = {sums[i].x, sums[i].y, sums[i].z, sums[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        store(problem_, i * ptx::kMmaN + ptx::lane() % ptx::kRowLanes * 2 + j % 2,
              own_column(j / 2), fmaf(values[j], output_scales_[j / 2], bias_[j / 2]));
      }
    }
  }

  const Parameters& parameters_;
  const Problem& problem_;
  Storage& storage_;
  int warp_;
  Decoder decoder_{{}, problem_.weights.high_first};
  gpu::streaming::Chunk chunk_ = {};
  typename ScaleLoader::Pending pending_ = {};
  float output_scales_[2] = {};
  float bias_[2] = {};
};

}  // namespace ragtile::gpu::sm90::split
