// One kernel for every format: a team of threads holds a block, agrees on its amax,
// and writes its scale and codes.
#include "cuda/common/grid.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/quantize/global_scale.hpp"
#include "formats/divider.hpp"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kVectorLength = 16;

template <class Format>
struct BlockTeam {
  static constexpr int kVectorsAcross = Format::kBlockColumns / kVectorLength;
  static constexpr int kSize = min(kVectorsAcross * Format::kBlockRows, kPatchThreads);
  static constexpr int kRowsAtOnce = kSize / kVectorsAcross;
  static constexpr int kVectorsEach = Format::kBlockRows / kRowsAtOnce;
  // FP4 has the most arithmetic for each byte, so its teams spread their indexing over two blocks.
  static constexpr int kBlocksDown = Format::Element::kPerByte;

  static __device__ uint32_t block_row(const ThreadCoordinate& thread, int block) {
    return thread.patch_row * kBlocksDown + block;
  }

  static __device__ Coordinate coordinate(const ThreadCoordinate& thread, int block, int vector) {
    const uint32_t row = block_row(thread, 0) * Format::kBlockRows + thread.member / kVectorsAcross;
    return {thread.matrix,
            (thread.has_patch ? row : kNoRow) + block * Format::kBlockRows + vector * kRowsAtOnce,
            thread.patch_column * Format::kBlockColumns +
                thread.member % kVectorsAcross * kVectorLength};
  }
};

template <class Format>
struct Parameters {
  QuantizeProblem problem;
  PatchGrid<BlockTeam<Format>::kSize> grid;
};

template <class Format>
__device__ __forceinline__ void divide(float (&values)[kVectorLength], typename Format::Scale scale,
                                       const formats::Divider& divider) {
  if constexpr (requires { Format::inverse_scale(scale); }) {
#pragma unroll
    for (float& value : values) value *= Format::inverse_scale(scale);
  } else {
    divider.divide(values);
  }
}

template <class Format, class Input, class Team = BlockTeam<Format>>
__device__ __forceinline__ void quantize_block(
    const Vector<Input, kVectorLength> (&inputs)[Team::kVectorsEach], const QuantizedView& out,
    formats::ScaleContext context, const ThreadCoordinate& thread, int block) {
  using Element = typename Format::Element;
  using Codes = CodeVector<Format, kVectorLength>;
  uint32_t own_amax = 0;
#pragma unroll
  for (const auto& input : inputs) own_amax = max(own_amax, input.amax_bits());
  const float amax = float_of(team_max<Team::kSize>(own_amax));
  const uint32_t block_row = Team::block_row(thread, block);
  if (!thread.has_patch || block_row >= out.scales.rows) return;

  // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
  const auto scale = formats::block_scale<Format>(amax, context);
  if (thread.member == 0)
    *out.scale_at<Format>(thread.matrix, block_row, thread.patch_column) = scale;

  const float effective_scale = Format::effective_scale(scale, context);
  const bool divides = formats::can_divide_by(effective_scale);
  const formats::Divider divider(divides ? effective_scale : 1, amax, Element::kQuotientLimit);
#pragma unroll
  for (int vector = 0; vector < Team::kVectorsEach; ++vector) {
    Codes codes;
    if (divides) {
      float values[kVectorLength];
      inputs[vector].unpack(values);
      divide<Format>(values, scale, divider);
#pragma unroll
      for (int word = 0; word < Codes::kWords; ++word) {
        codes.words[word] =
            ptx::encode_word(Element{}, &values[word * kVectorLength / Codes::kWords]);
      }
    }
    reorder_nibbles<Format>(codes, out);
    Coordinate coordinate = Team::coordinate(thread, block, vector);
    coordinate.column /= Element::kPerByte;
    codes.store(out.data, coordinate);
  }
}

template <class Format, class Input>
__global__ void __launch_bounds__(kPatchThreads)
    quantize_kernel(const __grid_constant__ Parameters<Format> parameters) {
  using Team = BlockTeam<Format>;
  const QuantizeProblem& problem = parameters.problem;
  const ThreadCoordinate thread = parameters.grid.thread();
  Vector<Input, kVectorLength> inputs[Team::kBlocksDown][Team::kVectorsEach];
  const auto for_each_input = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Team::kBlocksDown * Team::kVectorsEach; ++i) {
      const int block = i / Team::kVectorsEach;
      const int vector = i % Team::kVectorsEach;
      visit(inputs[block][vector], Team::coordinate(thread, block, vector));
    }
  };

  if (blockIdx.x < kEarlyBlocks / Team::kBlocksDown) {
    prefetch_global_scale(problem.out);
    for_each_input(
        [&](auto& input, Coordinate coordinate) { input.prefetch(problem.x, coordinate); });
  }
  ptx::griddepcontrol_wait();
  const auto context =
      problem.out.context<Format>(thread.has_patch ? thread.matrix : 0, 0, problem.pow2_scales);
  for_each_input([&](auto& input, Coordinate coordinate) { input.load(problem.x, coordinate); });
#pragma unroll
  for (int block = 0; block < Team::kBlocksDown; ++block) {
    quantize_block<Format, Input>(inputs[block], problem.out, context, thread, block);
  }
}

}  // namespace

void run(const QuantizeProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  if (problem.find_global_scale) find_global_scale(scope, problem.x, problem.out.global_scale);
  const View& scales = problem.out.scales;
  if (scales.empty()) return;
  visit_format_and_float(
      problem.out.format, problem.x.dtype, [&]<class Format, class Input>(Format, Input) {
        const int32_t patch_rows = ceil_div(scales.rows, BlockTeam<Format>::kBlocksDown);
        const Parameters<Format> parameters{problem, {scales.matrices, patch_rows, scales.columns}};
        launch(scope, quantize_kernel<Format, Input>, parameters.grid.shape(), parameters);
      });
}

}  // namespace ragtile::gpu
