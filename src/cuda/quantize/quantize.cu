// One kernel for every format: a team of threads holds a block, agrees on its largest magnitude,
// and writes its scale and codes.
#include "cuda/quantize/global_scale.hpp"
#include "cuda/quantize/grid.cuh"
#include "cuda/quantize/run.cuh"
#include "formats/divider.hpp"
#include "plan/dispatch.hpp"

namespace ragtile::gpu {
namespace {

constexpr int kRunLength = 16;

template <class Format>
struct BlockTeam {
  static constexpr int kRunsAcross = Format::kBlockColumns / kRunLength;
  static constexpr int kSize = lesser(kRunsAcross * Format::kBlockRows, kPatchThreads);
  static constexpr int kRowsAtOnce = kSize / kRunsAcross;
  static constexpr int kRunsEach = Format::kBlockRows / kRowsAtOnce;
  // FP4 has the most arithmetic for each byte, so its teams spread their indexing over two blocks.
  static constexpr int kBlocksDown = Format::Element::kPerByte;

  static __device__ uint32_t block_row(const Seat& seat, int block) {
    return seat.patch_row * kBlocksDown + block;
  }

  static __device__ Place place(const Seat& seat, int block, int run) {
    const uint32_t row = block_row(seat, 0) * Format::kBlockRows + seat.member / kRunsAcross;
    return {seat.matrix,
            (seat.has_patch ? row : kNoRow) + block * Format::kBlockRows + run * kRowsAtOnce,
            seat.patch_column * Format::kBlockColumns + seat.member % kRunsAcross * kRunLength};
  }
};

template <class Format>
struct Parameters {
  plan::QuantizeProblem problem;
  PatchGrid<BlockTeam<Format>::kSize> grid;
};

template <class Format>
__device__ __forceinline__ void divide(float (&values)[kRunLength], typename Format::Scale scale,
                                       const formats::Divider& divider) {
  if constexpr (requires { Format::inverse_step(scale); }) {
#pragma unroll
    for (float& value : values) value *= Format::inverse_step(scale);
  } else {
    divider.divide(values);
  }
}

template <class Format, class Input, class Team = BlockTeam<Format>>
__device__ __forceinline__ void quantize_block(
    const Run<Input, kRunLength> (&inputs)[Team::kRunsEach], const plan::QuantizedView& out,
    formats::ScaleContext context, const Seat& seat, int block) {
  using Element = typename Format::Element;
  using Codes = CodeRun<Format, kRunLength>;
  uint32_t own_largest = 0;
#pragma unroll
  for (const auto& input : inputs) own_largest = max(own_largest, input.largest_magnitude());
  const float largest = float_of(team_max<Team::kSize>(own_largest));
  const uint32_t block_row = Team::block_row(seat, block);
  if (!seat.has_patch || block_row >= out.scales.rows) return;

  // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
  const auto scale = formats::block_scale<Format>(largest, context);
  if (seat.member == 0) *out.scale_at<Format>(seat.matrix, block_row, seat.patch_column) = scale;

  const float step = Format::step(scale, context);
  const bool divides = formats::can_divide_by(step);
  const formats::Divider divider(divides ? step : 1, largest, Element::kQuotientLimit);
#pragma unroll
  for (int run = 0; run < Team::kRunsEach; ++run) {
    Codes codes;
    if (divides) {
      float values[kRunLength];
      inputs[run].unpack(values);
      divide<Format>(values, scale, divider);
#pragma unroll
      for (int word = 0; word < Codes::kWords; ++word) {
        codes.words[word] = ptx::encode_word(Element{}, &values[word * kRunLength / Codes::kWords]);
      }
    }
    reorder_nibbles<Format>(codes, out);
    Place place = Team::place(seat, block, run);
    place.column /= Element::kPerByte;
    codes.store(out.data, place);
  }
}

template <class Format, class Input>
__global__ void __launch_bounds__(kPatchThreads)
    quantize_kernel(const __grid_constant__ Parameters<Format> parameters) {
  using Team = BlockTeam<Format>;
  const plan::QuantizeProblem& problem = parameters.problem;
  const Seat seat = parameters.grid.seat();
  Run<Input, kRunLength> inputs[Team::kBlocksDown][Team::kRunsEach];
  const auto for_each_input = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Team::kBlocksDown * Team::kRunsEach; ++i) {
      const int block = i / Team::kRunsEach;
      const int run = i % Team::kRunsEach;
      visit(inputs[block][run], Team::place(seat, block, run));
    }
  };

  if (blockIdx.x < kEarlyBlocks / Team::kBlocksDown) {
    prefetch_global_scale(problem.out);
    for_each_input([&](auto& input, Place place) { input.prefetch(problem.x, place); });
  }
  ptx::wait_for_previous_kernel();
  const auto context =
      problem.out.context<Format>(seat.has_patch ? seat.matrix : 0, problem.pow2_scales);
  for_each_input([&](auto& input, Place place) { input.load(problem.x, place); });
#pragma unroll
  for (int block = 0; block < Team::kBlocksDown; ++block) {
    quantize_block<Format, Input>(inputs[block], problem.out, context, seat, block);
  }
}

}  // namespace

void run(const plan::QuantizeProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  if (problem.find_global_scale) find_global_scale(scope, problem.x, problem.out.global_scale);
  const plan::View& scales = problem.out.scales;
  if (scales.empty()) return;
  plan::visit_format_and_float(
      problem.out.format, problem.x.dtype, [&]<class Format, class Input>(Format, Input) {
        const int32_t patch_rows = ceil_div(scales.rows, BlockTeam<Format>::kBlocksDown);
        const Parameters<Format> parameters{problem, {scales.matrices, patch_rows, scales.columns}};
        launch(scope, quantize_kernel<Format, Input>, parameters.grid.shape(), parameters);
      });
}

}  // namespace ragtile::gpu
