// Bring the weights' scales to a stage. The producers call `start` with the stage's other loads,
// and `finish` one stage's time later.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/gemm/sm80/stage.cuh"

namespace ragtile::gpu::sm80 {

// For FP32 scales of both block shapes, or of each channel or tensor.
template <class Geometry>
class FloatScaleLoader {
 public:
  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    const QuantizedView& weights = at.operands.weights;
    const uint32_t row = weight_row<Geometry>(at.operands, at.column, producer_thread<Geometry>());
    const bool is_square = weights.format == RAGTILE_FORMAT_FP8_128X128;
    scale_ = weights.scales.at<float>(at.work.matrix,
                                      is_square ? row / formats::Fp8_128x128::kBlockRows : row,
                                      at.work.k.first_k_block);
  }

  __device__ __forceinline__ void start(const StageCoordinate& at, auto& scales) {
    if (producer_thread<Geometry>() < Geometry::kSubtileColumns)
      ptx::cp_async(&scales[producer_thread<Geometry>()].each[0].scale, scale_);
    const View& view = at.operands.weights.scales;
    if (view.columns > 1) scale_ += view.column_stride;
  }

  __device__ void finish(const Operands&, const Work&, auto&) const {}

 private:
  const float* scale_ = nullptr;  // of the next stage
};

// Records may have any alignment, so they pass through registers. A thread loads some pieces of one
// weight row.
template <class Geometry, WeightDecoder Decoder, int kStageK, Part kPart>
class RecordLoader {
  using Records = gpu::Records<typename Decoder::Format, kPart>;

  static constexpr int kPieceK = Records::kPieceK;
  static constexpr int kPieceBytes = Records::bytes_for(kPieceK);
  static constexpr int kOwnK =
      max(kStageK * Geometry::kSubtileColumns / kRoleThreads<Geometry>, Decoder::kStagedK);
  static constexpr int kPieces = kOwnK / kPieceK;
  static constexpr int kRowThreads = kStageK / kOwnK;

 public:
  // The loads have only one stage's time to land, so the next subtile's first records are
  // prefetched.
  __device__ __forceinline__ void begin_subtile(const StageCoordinate& at) {
    const QuantizedView& weights = at.operands.weights;
    if (Records::are_absent(weights)) return;
    const auto row_for = [&](uint32_t column) {
      return Records::at(weights, at.work.matrix,
                         weight_row<Geometry>(at.operands, column, place()), 0);
    };
    row_ = row_for(at.column);
    column_ = at.column;
    const bool aligned =
        Records::step(weights) == 1 && reinterpret_cast<uintptr_t>(row_) % kPieceBytes == 0;
    aligned_bytes_ = aligned ? Records::row_bytes(weights) : 0;
    const uint32_t next = at.column + Geometry::kSubtileColumns;
    if (next < at.work.end_column) ptx::prefetch_to_l2(row_for(next));
  }

  // Does not wait for whole, aligned pieces.
  __device__ __forceinline__ void start(const StageCoordinate& at, auto&) {
    if (!takes_part()) return;
    const QuantizedView& weights = at.operands.weights;
    if (Records::are_absent(weights)) {
#pragma unroll
      for (auto& piece : pieces_) piece[0] = Records::kDefaultWord;
      return;
    }
    index_ = at.index;
    const uint32_t first = (at.index * kRowThreads + own_part()) * kPieces * kPieceBytes;
    const auto offset = [&](uint32_t byte) {
      return Records::are_swizzled(weights)
                 ? static_cast<uint32_t>(formats::Swizzle::offset(0, byte, 0))
                 : byte;
    };
    if (first + kPieces * kPieceBytes <= aligned_bytes_) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        ptx::ld_global_l2_128b<kPieceBytes>(row_ + offset(first + i * kPieceBytes), pieces_[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint32_t own = first + i * kPieceBytes;
      pieces_[i][0] = Records::template gather<kPieceBytes>(
          weights, [&](int byte) { return row_ + offset(own + byte) * Records::step(weights); },
          static_cast<int>(Records::row_bytes(weights) - own));
    }
  }

  __device__ __forceinline__ void finish(const Operands& operands, const Work& work,
                                         auto& scales) const {
    if (!takes_part()) return;
    constexpr int kJoined = max(Decoder::kStagedK / kPieceK, 1);  // the pieces of one staged scale
    constexpr int kEach = kJoined * kPieceK / Decoder::kStagedK;
    static_assert(kJoined == 1 || (kJoined == 2 && kPieceBytes == 2));
    Stager<Decoder, kPart> stage(operands.weights);
    auto* const own = &stage.part_of(scales[place()]).each[own_part() * kOwnK / Decoder::kStagedK];
#pragma unroll
    for (int i = 0; i < kPieces; i += kJoined) {
      const uint32_t word = kJoined == 1
                                ? pieces_[i][0]
                                : ptx::prmt(pieces_[i][0], pieces_[i + kJoined - 1][0], 0x5410);
#pragma unroll
      for (int j = 0; j < kEach; ++j) own[i / kJoined * kEach + j] = stage(&word, j);
    }
    stage.revise(1, [&](int, auto revise) {
      revise(*own, work.matrix, weight_row<Geometry>(operands, column_, place()), index_);
    });
  }

 private:
  static __device__ uint32_t place() { return producer_thread<Geometry>() / kRowThreads; }
  static __device__ uint32_t own_part() { return producer_thread<Geometry>() % kRowThreads; }
  static __device__ bool takes_part() {
    return kRowThreads * Geometry::kSubtileColumns >= kRoleThreads<Geometry> ||
           place() < Geometry::kSubtileColumns;
  }

  const uint8_t* row_ = nullptr;
  uint32_t aligned_bytes_ = 0;
  uint32_t pieces_[kPieces][1] = {};
  uint32_t column_ = 0;  // these two say whose the pieces are
  int32_t index_ = 0;
};

// Runs any number of those loaders.
template <class... Loaders>
struct Each : Loaders... {
  __device__ __forceinline__ void begin_subtile([[maybe_unused]] const StageCoordinate& at) {
    (Loaders::begin_subtile(at), ...);
  }
  __device__ __forceinline__ void start([[maybe_unused]] const StageCoordinate& at, auto& scales) {
    (Loaders::start(at, scales), ...);
  }
  __device__ __forceinline__ void finish([[maybe_unused]] const Operands& operands,
                                         [[maybe_unused]] const Work& work, auto& scales) const {
    (Loaders::finish(operands, work, scales), ...);
  }
};

template <class Geometry, WeightDecoder Decoder, int kStageK>
__device__ auto loaders_for() {
  if constexpr (HasNoScales<Decoder>) {
    return Each<>{};
  } else if constexpr (CopiesScales<Decoder>) {
    return FloatScaleLoader<Geometry>{};
  } else if constexpr (StagesZeroPoints<Decoder>) {
    return Each<RecordLoader<Geometry, Decoder, kStageK, Part::kScales>,
                RecordLoader<Geometry, Decoder, kStageK, Part::kZeroPoints>>{};
  } else {
    return RecordLoader<Geometry, Decoder, kStageK, Part::kScales>{};
  }
}

template <class Geometry, WeightDecoder Decoder, int kStageK>
using WeightScaleLoader = decltype(loaders_for<Geometry, Decoder, kStageK>());

}  // namespace ragtile::gpu::sm80
