// One kernel for every format: a team of threads holds a block, agrees on its scale,
// and writes that and its codes.
#include "cuda/quantize/global_scale.hpp"
#include "cuda/quantize/teams.cuh"
#include "formats/divider.hpp"
#include "formats/scale_search.hpp"
#include "formats/table.hpp"

namespace ragtile::gpu {
namespace {

template <class Input>
using InputVector = Vector<Input, kQuantizedVectorLength>;
using Floats = float[kQuantizedVectorLength];

template <class Team>
__device__ __forceinline__ formats::Reach reach_of(const Floats& values) {
  uint32_t below = 0;
  uint32_t above = 0;
#pragma unroll
  for (const float value : values) {
    below = max(below, formats::Reach::bits_below(value));
    above = max(above, formats::Reach::bits_above(value));
  }
  return {float_of(team_max<Team::kSize>(below)), float_of(team_max<Team::kSize>(above))};
}

// A method chooses a block's scale, from its amax and from the thread's first vector of it. Every
// thread of a warp calls it.
template <class Format>
struct Nearest {
  __device__ Nearest(const QuantizeProblem&, Coordinate) {}

  template <class Team, class Input>
  static __device__ __forceinline__ auto choose(float amax, formats::ScaleContext context,
                                                const InputVector<Input>& input) {
    if constexpr (formats::HasZeroPoints<Format>) {
      if (context.symmetric) return Format::Scale::spanning({amax, amax}, true);
      Floats values;
      input.unpack(values);
      return Format::Scale::spanning(reach_of<Team>(values), false);
    } else {
      return formats::block_scale<Format>(amax, context);
    }
  }
};

template <class Format>
class Search {
  static_assert(kQuantizedVectorLength == formats::kSearchVectorLength);

 public:
  __device__ Search(const QuantizeProblem& problem, Coordinate first) {
    InputVector<float> importance;
    importance.load(problem.importance, {0, first.matrix, first.column});
    importance.unpack(importance_);
    if (problem.importance.present()) return;
#pragma unroll
    for (float& value : importance_) value = 1;
  }

  template <class Team, class Input>
  __device__ __forceinline__ auto choose(float amax, formats::ScaleContext context,
                                         const InputVector<Input>& input) const {
    static_assert(Team::kVectorsEach == 1);
    const auto usual = Nearest<Format>::template choose<Team>(amax, context, input);
    const auto sum = [](float own) { return team_sum<Team::kSize>(own); };
    Floats values;
    input.unpack(values);
    if constexpr (formats::HasZeroPoints<Format>) {
      return formats::searched_grid<kQuantizedVectorLength>(
          usual, reach_of<Team>(values), context.symmetric, values, importance_, sum);
    } else {
      return formats::searched_scale<Format, kQuantizedVectorLength>(usual, context, values,
                                                                     importance_, sum);
    }
  }

 private:
  Floats importance_;
};

template <class Team>
struct Parameters {
  QuantizeProblem problem;
  Team teams;
};

// A search may choose a scale that is too small for the amax. The divider then saturates.
template <class Format, class Method>
__device__ __forceinline__ void divide(Floats& values, typename Format::Scale scale,
                                       const formats::Divider& divider) {
  if constexpr (std::same_as<Method, Nearest<Format>> &&
                requires { Format::inverse_scale(scale); }) {
#pragma unroll
    for (float& value : values) value *= Format::inverse_scale(scale);
  } else {
    divider.divide(values);
  }
}

template <class Format, class Team, class Input, class Method>
__device__ __forceinline__ void quantize_block(const InputVector<Input>* inputs,
                                               const Method& method, const QuantizedView& out,
                                               formats::ScaleContext context,
                                               const ThreadCoordinate& thread, int block) {
  using Element = typename Format::Element;
  using Codes = CodeVector<Format, kQuantizedVectorLength>;
  uint32_t own_amax = 0;
#pragma unroll
  for (int vector = 0; vector < Team::kVectorsEach; ++vector) {
    own_amax = max(own_amax, inputs[vector].amax_bits());
  }
  const float amax = float_of(team_max<Team::kSize>(own_amax));
  const auto scale = method.template choose<Team>(amax, context, *inputs);
  const uint32_t block_row = Team::block_row(thread, block);
  if (!thread.has_patch || block_row >= out.scales.rows) return;

  // The padding of swizzled scales is blocks of zeros like any other, with no codes to write.
  if (thread.member == 0)
    out.store_scale<Format>(thread.matrix, block_row, thread.patch_column, scale);

  const float effective_scale = Format::effective_scale(scale, context);
  const bool divides = formats::can_divide_by(effective_scale);
  const formats::Divider divider(divides ? effective_scale : 1, amax, Element::kQuotientLimit);
#pragma unroll
  for (int vector = 0; vector < Team::kVectorsEach; ++vector) {
    Codes codes;
    if (divides) {
      Floats values;
      inputs[vector].unpack(values);
      divide<Format, Method>(values, scale, divider);
      if constexpr (formats::HasZeroPoints<Format>) {
#pragma unroll
        for (float& value : values) value += scale.zero;
      }
#pragma unroll
      for (int word = 0; word < Codes::kWords; ++word) {
        codes.words[word] =
            ptx::encode_word(Element{}, &values[word * kQuantizedVectorLength / Codes::kWords]);
      }
    } else if constexpr (formats::HasZeroPoints<Format>) {
#pragma unroll
      for (uint32_t& word : codes.words) word = Element::kSymmetricZero * 0x1111'1111U;
    }
    reorder_nibbles<Format>(codes, out);
    Coordinate coordinate = Team::coordinate(thread, block * Team::kVectorsEach + vector);
    coordinate.column /= Element::kPerByte;
    codes.store(out.data, coordinate);
  }
}

// With 0 the compiler chooses, and it would make INT4's search spill to fit a second block.
template <class Format, class Method>
constexpr int kLeastBlocksPerSm =
    formats::HasZeroPoints<Format> && std::same_as<Method, Search<Format>> ? 1 : 0;

template <class Format, class Input, class Team, class Method>
__global__ void __launch_bounds__(kPatchThreads, kLeastBlocksPerSm<Format, Method>)
    quantize_kernel(const __grid_constant__ Parameters<Team> parameters) {
  const QuantizeProblem& problem = parameters.problem;
  const ThreadCoordinate thread = parameters.teams.thread();
  if (blockIdx.x < kEarlyBlocks / Team::kBlocksDown) {
    prefetch_global_scale(problem.out);
    Team::template prefetch<Input>(problem.x, thread);
  }
  ptx::griddepcontrol_wait();
  const auto context =
      problem.out.context<Format>(thread.has_patch ? thread.matrix : 0, 0, problem.pow2_scales);
  InputVector<Input> inputs[Team::kRowsEach];
  Team::template load<Input>(problem.x, thread, inputs);
  const Method method(problem, Team::coordinate(thread, 0));
#pragma unroll
  for (int block = 0; block < Team::kBlocksDown; ++block) {
    quantize_block<Format, Team>(&inputs[block * Team::kVectorsEach], method, problem.out, context,
                                 thread, block);
  }
}

template <class Format, class Input, class Method>
void launch_method(const DeviceScope& scope, const QuantizeProblem& problem) {
  const auto launch_teams = [&]<class Team>(const Team& teams) {
    launch(scope, quantize_kernel<Format, Input, Team, Method>, teams.shape(),
           Parameters<Team>{problem, teams});
  };
  // 4 bits have the most arithmetic for each byte, so teams spread their indexing over two blocks.
  // A search has no registers for the second.
  constexpr int kBlocks = std::same_as<Method, Nearest<Format>> ? Format::Element::kPerByte : 1;
  const View& scales = problem.out.scales;
  problem.x.is_column_major() ? launch_teams(ColumnMajorTeam<Format>(scales))
                              : launch_teams(RowMajorTeam<Format, kBlocks>(scales));
}

}  // namespace

void run(const QuantizeProblem& problem, Queue queue) {
  const DeviceScope scope(queue);
  if (problem.find != Find::kNone) find_global_scale(scope, problem);
  if (problem.out.scales.empty()) return;
  visit_format_and_float(problem.out.format, problem.x.dtype,
                         [&]<class Format, class Input>(Format, Input) {
                           if constexpr (formats::Searchable<Format>) {
                             if (problem.search)
                               return launch_method<Format, Input, Search<Format>>(scope, problem);
                           }
                           launch_method<Format, Input, Nearest<Format>>(scope, problem);
                         });
}

}  // namespace ragtile::gpu
