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

  static __device__ Place place(const Seat& seat, int run) {
    const uint32_t row = seat.patch_row * Format::kBlockRows + seat.member / kRunsAcross;
    return {seat.matrix, (seat.has_patch ? row : kNoRow) + run * kRowsAtOnce,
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
                                       float step, float largest) {
  if constexpr (requires { Format::inverse_step(scale); }) {
#pragma unroll
    for (float& value : values) value *= Format::inverse_step(scale);
  } else if (formats::Divider::serves(step, largest)) {
    const formats::Divider divider(step);
#pragma unroll
    for (float& value : values) value = divider(value);
  } else {
#pragma unroll
    for (float& value : values) value /= step;
  }
}

template <class Format, class Input>
__global__ void __launch_bounds__(kPatchThreads)
    quantize_kernel(const __grid_constant__ Parameters<Format> parameters) {
  using Team = BlockTeam<Format>;
  using Codes = CodeRun<Format, kRunLength>;
  const plan::QuantizedView& out = parameters.problem.out;
  const Seat seat = parameters.grid.seat();
  ptx::wait_for_previous_kernel();

  Run<Input, kRunLength> inputs[Team::kRunsEach];
#pragma unroll
  for (int run = 0; run < Team::kRunsEach; ++run) {
    inputs[run].load(parameters.problem.x, Team::place(seat, run));
  }
  const auto context =
      out.context<Format>(seat.has_patch ? seat.matrix : 0, parameters.problem.pow2_scales);

  uint32_t own_largest = 0;
#pragma unroll
  for (const auto& input : inputs) own_largest = max(own_largest, input.largest_magnitude());
  const float largest = float_of(team_max<Team::kSize>(own_largest));
  if (!seat.has_patch) return;

  // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
  const auto scale = formats::block_scale<Format>(largest, context);
  if (seat.member == 0) *out.scale_at<Format>(seat.matrix, seat.patch_row, seat.patch_column) = scale;

  const float step = Format::step(scale, context);
#pragma unroll
  for (int run = 0; run < Team::kRunsEach; ++run) {
    Codes codes;
    if (formats::can_divide_by(step)) {
      float values[kRunLength];
      inputs[run].unpack(values);
      divide<Format>(values, scale, step, largest);
#pragma unroll
      for (int word = 0; word < Codes::kWords; ++word) {
        codes.words[word] = ptx::encode_word(typename Format::Element{},
                                             &values[word * kRunLength / Codes::kWords]);
      }
    }
    reorder_nibbles<Format>(codes, out);
    Place place = Team::place(seat, run);
    place.column /= Format::Element::kPerByte;
    codes.store(out.data, place);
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
        const Parameters<Format> parameters{problem, {scales.matrices, scales.rows, scales.columns}};
        launch(scope, quantize_kernel<Format, Input>, parameters.grid.shape(), parameters);
      });
}

}  // namespace ragtile::gpu
