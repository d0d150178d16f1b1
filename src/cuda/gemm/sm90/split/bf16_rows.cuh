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
  static constexpr int kBoxK = kSharedRowBytes / sizeof(formats::BFloat16);
  static constexpr int kRowBoxes = kStepK / kBoxK;
  static constexpr int kRowGroups = kRows / ptx::kMmaN;

  using ScaleLoader = streaming::ScaleLoader<Decoder, kStepK, kColumns>;
  using RowScales = StagedScales<Decoder, kStepK>;

  // The rows follow it, in boxes side by side along K: one step for each warp, or all that the
  // block has prepared.
  struct Storage {
    Box<kColumns> weights[kWarpgroupWarps][kStepBytes / kSharedRowBytes];
    RowScales scales[kWarpgroupWarps][kColumns];
    float4 sums[kRowGroups][kWarpThreads];
    float squares[kMostPreparedBlocks];
    ptx::Mbarrier full[kWarpgroupWarps];
    ptx::Mbarrier has_sums[kWarpgroupWarps];
  };

 public:
  static constexpr int kBoxRows = kRows;
  // Decoding E4M3 takes the most registers.
  static constexpr int kBlocksPerSm =
      kRowGroups > 1 || std::same_as<typename Format::Element, formats::E4M3> ? 2 : 3;

  struct Parameters {
    explicit Parameters(const Problem& problem)
        : problem(problem),
          scale_loader(problem),
          steps(ceil_div(problem.weights.columns, kStepK)),
          k_blocks(steps * (kStepK / kBlockK)),
          box_rows(problem.prepares_rows() ? problem.out.rows : kRows) {}

    [[nodiscard]] int64_t shared_bytes() const {
      const int64_t held_steps = problem.prepares_rows() ? steps : kWarpgroupWarps;
      return sizeof(Storage) + held_steps * kRowBoxes * box_rows * kSharedRowBytes;
    }

    Problem problem;
    ScaleLoader scale_loader;
    int32_t steps;
    int32_t k_blocks;  // that the block prepares, if it does
    int32_t box_rows;
  };

  // It comes before the wait for the previous kernel, and a __syncthreads follows.
  __device__ __forceinline__ Bf16Rows(const Parameters& parameters, const Descriptors& descriptors,
                                      void* shared)
      : parameters_(parameters),
        problem_(parameters.problem),
        descriptors_(descriptors),
        storage_(*static_cast<Storage*>(shared)),
        warp_(ptx::warp()) {
    if (threadIdx.x == 0) {
      for (ptx::Mbarrier& full : storage_.full) full.init(1);
      for (ptx::Mbarrier& has_sums : storage_.has_sums) has_sums.init(kWarpArrivals);
    }
    if constexpr (!HasNoScales<Decoder>) {
      using Records = gpu::Records<Format>;
      const uint32_t byte = threadIdx.x % 8 * 128;
      if (byte < Records::row_bytes(problem_.weights))
        ptx::prefetch_to_l2(
            Records::at(problem_.weights, 0, weight_row(problem_, threadIdx.x / 8), byte));
    }
  }

  __device__ __forceinline__ void start() {
    load(warp_);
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
    if (at.row != kNoRow) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *piece_at(at.column / kBoxK, at.row, at.column % kBoxK / 8 + i) =
            reinterpret_cast<const uint4*>(piece.words)[i];
      }
    }
  }

  __device__ __forceinline__ void finish() {
    if (problem_.prepares_rows()) __syncthreads();
#pragma unroll 1
    for (int step = warp_; step < parameters_.steps; step += kWarpgroupWarps) {
      uint4 weights[kMmas];
      decode_weights(step, weights);
      uint4 rows[kRowGroups][kMmas / 2];
      read_rows(step, rows);
      // A warp's next loads could overtake its own reads.
      ptx::fence_proxy_async();
      __syncwarp();
      load(step + kWarpgroupWarps);

      float4 sums[kRowGroups] = {};
      if (step > 0) {
        storage_.has_sums[warp_].wait((step - 1) / kWarpgroupWarps % 2);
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
      __syncwarp();
      if (ptx::lane() < kWarpArrivals) storage_.has_sums[(step + 1) % kWarpgroupWarps].arrive();
    }
  }

 private:
  static __device__ uint32_t own_column(int half) {
    return ptx::lane() / ptx::kRowLanes + half * 8;
  }

  // The swizzle goes by the address, so a box need not be eight rows tall.
  [[nodiscard]] __device__ uint4* piece_at(uint32_t box, uint32_t row, uint32_t piece) const {
    return reinterpret_cast<uint4*>(reinterpret_cast<char*>(&storage_ + 1) +
                                    ptx::swizzled(box * parameters_.box_rows + row, piece));
  }

  __device__ __forceinline__ void load(int step) {
    if (step >= parameters_.steps) return;
    if (ptx::elect_one()) {
      ptx::Mbarrier& full = storage_.full[warp_];
      const bool loads_rows = !problem_.prepares_rows();
      full.arrive_expect_tx(sizeof storage_.weights[0] +
                            (loads_rows ? kRowBoxes * sizeof(Box<kRows>) : 0));
#pragma unroll
      for (int box = 0; box < kStepBytes / kSharedRowBytes; ++box)
        descriptors_.load_weights(&storage_.weights[warp_][box],
                                  step * kStepBytes + box * kSharedRowBytes, full);
      auto* const boxes = reinterpret_cast<Box<kRows>*>(&storage_ + 1) + warp_ * kRowBoxes;
#pragma unroll
      for (int box = 0; box < kRowBoxes; ++box) {
        if (loads_rows)
          ptx::tma_load(boxes + box, descriptors_.rows, {step * kStepK + box * kBoxK, 0}, full);
      }
    }
    pending_ = parameters_.scale_loader.start(problem_, {chunk_, first_column(), step},
                                              storage_.scales[warp_]);
  }

  // These two bring a step to registers, which frees its memory for the warp's next.
  __device__ __forceinline__ void decode_weights(int step, uint4 (&weights)[kMmas]) const {
    ScaleLoader::finish(problem_, {chunk_, first_column(), step}, pending_, storage_.scales[warp_]);
    storage_.full[warp_].wait(step / kWarpgroupWarps % 2);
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
  }

  __device__ __forceinline__ void read_rows(int step, uint4 (&rows)[kRowGroups][kMmas / 2]) const {
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      const uint32_t row = min(i * ptx::kMmaN + ptx::lane() % 8, parameters_.box_rows - 1);
      const uint32_t first_box = (problem_.prepares_rows() ? step : warp_) * kRowBoxes;
#pragma unroll
      for (int j = 0; j < kMmas / 2; ++j) {
        rows[i][j] = ptx::ldmatrix_x4(
            ptx::shared_address(piece_at(first_box + j / 2, row, ptx::lane() / 8)) ^ j % 2 * 64);
      }
    }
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
  const Descriptors& descriptors_;
  Storage& storage_;
  int warp_;
  Decoder decoder_{{}, problem_.weights.high_first};
  gpu::streaming::Chunk chunk_ = {};
  typename ScaleLoader::Pending pending_ = {};
  float output_scales_[2] = {};
  float bias_[2] = {};
};

}  // namespace ragtile::gpu::sm90::split
