// Brings the weights' scale records to the streaming kernel, and stages them.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/gemm/sm90/streaming/operands.cuh"

namespace ragtile::gpu::sm90::streaming {

// The host makes it, and a whole warp uses it.
template <WeightDecoder Decoder, int kStageK, int kColumns = kTileColumns,
          Part kPart = Part::kScales>
class RecordLoader {
  using Records = gpu::Records<typename Decoder::Format, kPart>;

  // A few lanes share a row's records, so that one load touches few cache lines.
  static constexpr int kPieceK = Records::kPieceK;
  static constexpr int kPieceBytes = Records::bytes_for(kPieceK);
  static constexpr int kRowLanes = kStageK / kPieceK;
  static constexpr int kRowsAtOnce = kWarpThreads / kRowLanes;
  static constexpr int kLoads = kColumns / kRowsAtOnce;
  static constexpr int kRunRows = 32;  // evenly spaced even in the swizzled layout
  static constexpr int kRunLoads = kRunRows / kRowsAtOnce;

 public:
  using Row = StagedScales<Decoder, kStageK>;
  using Scales = Row[kColumns];

  struct Pending {
    uint32_t pieces[kLoads][1];
  };

  explicit RecordLoader(const StreamingGemm& problem) {
    const QuantizedView& weights = problem.weights;
    const bool even = weights.swizzled ? problem.interleaving.first_up_row % kRunRows == 0
                                       : Records::view(weights).row_stride <
                                             INT32_MAX / kColumns / Records::kSize;
    has_even_pieces_ = even && Records::longest_load(weights) >= kPieceBytes;
    const auto step = [&](int row) {
      return static_cast<int32_t>(record_at(problem, 0, row, 0) - record_at(problem, 0, 0, 0));
    };
    load_step_ = step(kRowsAtOnce);
    run_step_ = step(kRunRows);
  }

  __device__ __forceinline__ Pending start(const StreamingGemm& problem, const StageCoordinate& at,
                                           Scales&) const {
    const uint32_t byte = (at.index * kRowLanes + own_piece()) * kPieceBytes;
    const auto inside = static_cast<int>(Records::row_bytes(problem.weights) - byte);
    Pending pending = {};
    if (Records::are_absent(problem.weights)) {
#pragma unroll
      for (auto& piece : pending.pieces) piece[0] = Records::kDefaultWord;
      return pending;
    }
    if (inside <= 0) return pending;
    if (has_even_pieces_ && at.column + kColumns <= problem.weights.data.rows) {
      const uint8_t* const first =
          record_at(problem, at.chunk.matrix, at.column + own_row(0), byte);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        ptx::ld_global_l2_128b<kPieceBytes>(
            first + (i / kRunLoads * run_step_ + i % kRunLoads * load_step_), pending.pieces[i]);
      }
      return pending;
    }
    const int64_t step = Records::step(problem.weights);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t row = min<uint32_t>(at.column + own_row(i), problem.weights.data.rows - 1);
      const uint8_t* const first = record_at(problem, at.chunk.matrix, row, byte);
      pending.pieces[i][0] = Records::template gather<kPieceBytes>(
          problem.weights, [&](int next) { return first + next * step; }, inside);
    }
    return pending;
  }

  static __device__ __forceinline__ void finish(const StreamingGemm& problem,
                                                const StageCoordinate& at, const Pending& pending,
                                                Scales& scales) {
    // If a staged scale spans the pieces of two lanes, then of each two rows each lane takes one.
    constexpr int kLanes = max(Decoder::kStagedK / kPieceK, 1);
    constexpr int kEach = kLanes * kPieceK / Decoder::kStagedK;
    static_assert(kLanes == 1 || (kLanes == 2 && kPieceBytes == 2));
    const uint32_t member = own_piece() % kLanes;
    Stager<Decoder, kPart> stage(problem.weights);
    const auto own_scales = [&](uint32_t load) {
      return &stage.part_of(scales[own_row(load + member)]).each[own_piece() / kLanes * kEach];
    };
#pragma unroll
    for (int i = 0; i < kLoads; i += kLanes) {
      uint32_t word = pending.pieces[i][0];
      if constexpr (kLanes == 2) {
        word = ptx::prmt(word, pending.pieces[i + 1][0], 0x5410);
        word = ptx::prmt(word, __shfl_xor_sync(kAllLanes, word, 1), member != 0 ? 0x3276 : 0x5410);
      }
#pragma unroll
      for (int j = 0; j < kEach; ++j) own_scales(i)[j] = stage(&word, j);
    }
    stage.revise(kLoads / kLanes, [&](int i, auto revise) {
      revise(*own_scales(i * kLanes), at.chunk.matrix,
             weight_row(problem, at.column + own_row(i * kLanes + member)),
             (at.index * kRowLanes + own_piece()) / kLanes);
    });
  }

 private:
  static __device__ uint32_t own_row(uint32_t load) {
    return load * kRowsAtOnce + ptx::lane() / kRowLanes;
  }
  static __device__ uint32_t own_piece() { return ptx::lane() % kRowLanes; }

  static RAGTILE_HOST_DEVICE const uint8_t* record_at(const StreamingGemm& problem, int32_t expert,
                                                      uint32_t row, uint32_t byte) {
    return Records::at(problem.weights, expert, problem.interleaving.stored_row(row), byte);
  }

  // Each lane's records in a row are one aligned piece, a step from the next.
  bool has_even_pieces_;
  int32_t load_step_;
  int32_t run_step_;
};

// A RecordLoader for each part that the format has.
template <WeightDecoder Decoder, int kStageK, int kColumns = kTileColumns>
struct ScaleLoader : RecordLoader<Decoder, kStageK, kColumns> {
  using RecordLoader<Decoder, kStageK, kColumns>::RecordLoader;
};

template <WeightDecoder Decoder, int kStageK, int kColumns>
  requires StagesZeroPoints<Decoder>
struct ScaleLoader<Decoder, kStageK, kColumns> {
  using First = RecordLoader<Decoder, kStageK, kColumns>;
  using Second = RecordLoader<Decoder, kStageK, kColumns, Part::kZeroPoints>;

  struct Pending {
    typename First::Pending scales;
    typename Second::Pending zero_points;
  };

  explicit ScaleLoader(const StreamingGemm& problem) : scales(problem), zero_points(problem) {}

  __device__ __forceinline__ Pending start(const StreamingGemm& problem, const StageCoordinate& at,
                                           auto& staged) const {
    return {scales.start(problem, at, staged), zero_points.start(problem, at, staged)};
  }

  static __device__ __forceinline__ void finish(const StreamingGemm& problem,
                                                const StageCoordinate& at, const Pending& pending,
                                                auto& staged) {
    First::finish(problem, at, pending.scales, staged);
    Second::finish(problem, at, pending.zero_points, staged);
  }

  First scales;
  Second zero_points;
};

template <WeightDecoder Decoder, int kStageK, int kColumns>
  requires HasNoScales<Decoder>
struct ScaleLoader<Decoder, kStageK, kColumns> {
  struct Pending {};

  explicit ScaleLoader(const StreamingGemm&) {}

  static __device__ Pending start(const StreamingGemm&, const StageCoordinate&, auto&) {
    return {};
  }
  static __device__ void finish(const StreamingGemm&, const StageCoordinate&, Pending, auto&) {}
};

}  // namespace ragtile::gpu::sm90::streaming
