// The split kernel for FP8 by FP8. One wgmma multiplies four k blocks, one in each warp, by the
// rows of all four, and a warp keeps the part that is its own. A thread for each result then
// promotes them.
#pragma once

#include "cuda/gemm/sm90/split/tile.cuh"

namespace ragtile::gpu::sm90::split {

template <int kRows>
class Fp8Rows {
  static constexpr int kRoundBlocks = 2 * kWarpgroupWarps;
  static constexpr int kSlots = 4;  // each holds a round
  static constexpr int kRowGroups = kRows / ptx::kMmaN;

  using Weights = Box<kColumns>[kRoundBlocks];
  using Rows = Box<kRows>[kRoundBlocks];

  struct Control {
    ptx::Mbarrier full[kSlots];
    float squares[kMostPreparedBlocks];
  };

  struct Scales {
    float rows[kRows];
    float weights[kColumns];
  };

 public:
  static constexpr int kBoxRows = kRows;
  // With a third block on an SM, that many rows would cost more than the split gains.
  static constexpr int kBlocksPerSm = kRowGroups == 1 ? 3 : 2;

  struct Parameters {
    explicit Parameters(const Problem& problem)
        : problem(problem),
          k_blocks(ceil_div(problem.weights.columns, kBlockK)),
          rounds(ceil_div(k_blocks, kRoundBlocks)),
          row_slots(problem.prepares_rows() ? rounds : min(rounds, kSlots)),
          is_per_channel(problem.weights.channel_scales().present()),
          no_bias(is_block_fp8(problem.weights) ? -0.0F : 0.0F) {}

    [[nodiscard]] int64_t shared_bytes() const {
      return min(rounds, kSlots) * sizeof(Weights) + row_slots * sizeof(Rows) + sizeof(Control) +
             k_blocks * sizeof(Scales);
    }

    Problem problem;
    int32_t k_blocks;  // that the block prepares, if it does
    int32_t rounds;
    int32_t row_slots;
    bool is_per_channel;
    float no_bias;  // its sign gives the other kernels' zeros
  };

  // It comes before the wait for the previous kernel, and a __syncthreads follows.
  __device__ __forceinline__ Fp8Rows(const Parameters& parameters, const Descriptors& descriptors,
                                     void* shared)
      : parameters_(parameters),
        problem_(parameters.problem),
        descriptors_(descriptors),
        weights_(static_cast<Weights*>(shared)),
        rows_(reinterpret_cast<Rows*>(weights_ + min(parameters.rounds, kSlots))),
        control_(*reinterpret_cast<Control*>(rows_ + parameters.row_slots)),
        scales_(reinterpret_cast<Scales*>(&control_ + 1)),
        weight_scales_(weight_scales(threadIdx.x / 8)) {
    if (threadIdx.x == 0) {
      for (ptx::Mbarrier& full : control_.full) full.init(kWarpgroupWarps);
    }
    ptx::prefetch_to_l2(weight_scales_);
  }

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int round = 0; round < min(parameters_.rounds, kSlots); ++round) load(round);
    copy_scales();
    bias_ = load_bias(problem_, own_column(), parameters_.no_bias);
  }

  [[nodiscard]] __device__ float* squares() const { return control_.squares; }

  __device__ __forceinline__ void put(Coordinate at, const RowPiece& piece) const {
    const auto [codes, scale] = quantize_in_teams(piece);
    if (at.row == kNoRow) return;
    const uint32_t k_block = at.column / kBlockK;
    codes.store_whole(rows_[0][0].bytes + k_block * sizeof(Box<kRows>) +
                      ptx::swizzled(at.row, threadIdx.x % kPieceTeam));
    if (threadIdx.x % kPieceTeam == 0) scales_[k_block].rows[at.row] = scale;
  }

  // A round's partial products replace its weights. The next round promotes them, and the one after
  // that refills their slot.
  __device__ __forceinline__ void finish() const {
    ptx::cp_async_wait_all();
    if (problem_.prepares_rows()) ptx::fence_proxy_async();
    float sums[kRowGroups] = {};
#pragma unroll 1
    for (int round = 0; round <= parameters_.rounds; ++round) {
      const bool refills = round >= 2 && round + kSlots - 2 < parameters_.rounds;
      if (refills) ptx::fence_proxy_async();
      __syncthreads();
      if (refills) load(round + kSlots - 2);
      if (round > 0) promote(round - 1, sums);
      if (round < parameters_.rounds) multiply(round);
    }
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      const float scale = parameters_.is_per_channel ? scales_[0].weights[own_column()] : 1;
      store(problem_, own_row(i), own_column(), __fadd_rn(__fmul_rn(sums[i], scale), bias_));
    }
  }

 private:
  // Thread i has value i % 4 of lane i / 4.
  static __device__ uint32_t own_column() { return threadIdx.x / 16 + threadIdx.x % 4 / 2 * 8; }
  static __device__ uint32_t own_row(int group) {
    return group * ptx::kMmaN + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
  }

  [[nodiscard]] __device__ const float* weight_scales(uint32_t column) const {
    const bool is_square = problem_.weights.format == formats::Fp8_128x128::kId;
    const uint32_t row = weight_row(problem_, column);
    return problem_.weights.scales.at<float>(
        0, is_square ? row / formats::Fp8_128x128::kBlockRows : row, 0);
  }

  [[nodiscard]] __device__ Rows& rows_of(int round) const {
    return rows_[problem_.prepares_rows() ? round : round % kSlots];
  }

  __device__ __forceinline__ void copy_scales() const {
    const uint32_t own = threadIdx.x / 8;
#pragma unroll 1
    for (int k_block = threadIdx.x % 8; k_block < parameters_.k_blocks; k_block += 8) {
      ptx::cp_async(&scales_[k_block].weights[own],
                    weight_scales_ + k_block * problem_.weights.scales.column_stride);
      if (!problem_.prepares_rows() && own < problem_.out.rows)
        ptx::cp_async(&scales_[k_block].rows[own], problem_.a_scales.at<float>(0, own, k_block));
    }
  }

  // Each warp asks for its own k blocks. TMA gives zeros for those past the end.
  __device__ __forceinline__ void load(int round) const {
    const int warp = ptx::warp();
    if (!ptx::elect_one()) return;
    ptx::Mbarrier& full = control_.full[round % kSlots];
    const uint32_t bytes = sizeof(Weights) + (problem_.prepares_rows() ? 0 : sizeof(Rows));
    full.arrive_expect_tx(bytes / kWarpgroupWarps);
#pragma unroll
    for (int first = 0; first < kRoundBlocks; first += kWarpgroupWarps) {
      const int32_t k = (round * kRoundBlocks + first + warp) * kBlockK;
      descriptors_.load_weights(&weights_[round % kSlots][first + warp], k, full);
      if (!problem_.prepares_rows())
        ptx::tma_load(&rows_of(round)[first + warp], descriptors_.rows, {k, 0}, full);
    }
  }

  __device__ __forceinline__ void multiply(int round) const {
    constexpr int kHalves = kRoundBlocks / kWarpgroupWarps;
    const int warp = ptx::warp();
    const auto box_of = [&](int half) -> auto& {
      return weights_[round % kSlots][half * kWarpgroupWarps + warp];
    };
    control_.full[round % kSlots].wait(round / kSlots % 2);
    ptx::KBlockFragments fragments[kHalves];
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) {
      fragments[i / 4][i % 4] = ptx::ldmatrix_x4(
          ptx::shared_address(&box_of(i / 4)) +
          ptx::swizzled(ptx::lane() % kColumns, i % 4 * 2 + ptx::lane() / kColumns));
    }
    ptx::Fragment<kWarpgroupWarps * kRows> products[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::wgmma_k_block(products[half], fragments[half],
                         ptx::MatrixDescriptor(&rows_of(round)[half * kWarpgroupWarps]));
    }
    ptx::wgmma_wait_group();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::fence_operand(products[half]);
#pragma unroll
      for (int i = 0; i < kWarpgroupWarps * kRowGroups; ++i) {
        const float* const values = &products[half].values[4 * i];
        auto* const partials = reinterpret_cast<float4*>(&box_of(half));
        if (i / kRowGroups == warp)
          partials[i % kRowGroups * kWarpThreads + ptx::lane()] = {values[0], values[1], values[2],
                                                                   values[3]};
      }
    }
  }

  __device__ __forceinline__ void promote(int round, float (&sums)[kRowGroups]) const {
#pragma unroll
    for (int i = 0; i < kRoundBlocks; ++i) {
      const int k_block = round * kRoundBlocks + i;
      const Scales& scales = scales_[min(k_block, parameters_.k_blocks - 1)];
      const float weight_scale = parameters_.is_per_channel ? 1 : scales.weights[own_column()];
      const auto* const partials = reinterpret_cast<const float*>(&weights_[round % kSlots][i]);
#pragma unroll
      for (int j = 0; j < kRowGroups; ++j) {
        const float sum = fmaf(scales.rows[own_row(j)] * weight_scale,
                               partials[j * kThreads + threadIdx.x], sums[j]);
        if (k_block < parameters_.k_blocks) sums[j] = sum;
      }
    }
  }

  const Parameters& parameters_;
  const Problem& problem_;
  const Descriptors& descriptors_;
  Weights* weights_;
  Rows* rows_;
  Control& control_;
  Scales* scales_;
  const float* weight_scales_;  // of the column whose scales this thread copies
  float bias_ = 0;
};

}  // namespace ragtile::gpu::sm90::split
