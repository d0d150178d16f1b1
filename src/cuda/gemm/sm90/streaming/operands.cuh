// What a family of the streaming kernel must say, and what the families share.
#pragma once

#include "cuda/gemm/sm90/streaming/gather.cuh"
#include "cuda/gemm/streaming/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "schedule/sm90_streaming.hpp"

namespace ragtile::gpu::sm90::streaming {

// Which part of the operands a stage holds. A tile's columns are rows of the weights, in the order
// of the problem's Interleaving.
struct StageCoordinate {
  const Chunk& chunk;
  uint32_t column;               // the tile's first
  int32_t index;                 // along K
  bool tma_brings_rows = false;  // as it does for a dense product that has a kernel to itself
};

// The boxes of each operand lie side by side along K.
template <class Geometry, int kWeightBoxes, int kRowBoxes>
struct StageBoxes {
  Box<kTileColumns> b[kWeightBoxes];
  Box<Geometry::kRows> a[kRowBoxes];
};

// Each function is called by a whole warp.
template <class Type>
concept Operands =
    OutputScaling<Type> &&
    requires(const StreamingGemm& problem, const StageCoordinate& at, typename Type::Stage& stage,
             typename Type::Scales& scales, const typename Type::WeightScaleLoader loader,
             typename Type::RowLoader row_loader, typename Type::Consumer consumer,
             Accumulator<typename Type::Geometry>& accumulator, typename Type::Tables& tables) {
      typename Type::Number;  // an element of `stage.a`
      { Type::kStageK } -> std::convertible_to<int>;
      { Type::kReadsStageByLoads } -> std::convertible_to<bool>;  // and not only by wgmma
      // The rows are loaded between these two calls. The host makes the loader from the problem.
      loader.finish(problem, at, loader.start(problem, at, scales.b), scales.b);
      // Loads the rows and their scales, or only the scales if TMA brings the rows. Each chunk has
      // a new loader.
      row_loader.load(problem, at, stage, scales);
      tables.init();
      requires std::constructible_from<typename Type::Consumer, const StreamingGemm&,
                                       typename Type::Tables&>;
      // Leaves no wgmma in flight.
      consumer.multiply(accumulator, at, stage, scales);
    };

template <class Number, int kRows, int kBoxes>
__device__ __forceinline__ void gather_unless_brought(const StreamingGemm& problem,
                                                      const StageCoordinate& at,
                                                      Box<kRows> (&boxes)[kBoxes]) {
  constexpr int kStageK = kBoxes * kSharedRowBytes / sizeof(Number);
  if (!at.tma_brings_rows)
    gather_rows<Number, kRows, kBoxes>(problem.a, at.chunk.rows, at.index * kStageK, boxes);
}

// The GPU does not spread a small grid evenly, unless its blocks are too large to do otherwise.
inline int evenly_spread(int shared_bytes, int blocks, int sms) {
  return max(shared_bytes, most_shared_bytes(ceil_div(blocks, sms) + 1) + 1024);
}

}  // namespace ragtile::gpu::sm90::streaming
