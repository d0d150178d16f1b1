// Ends the first GEMM of an expert. A thread holds the same columns of the gate's panel and of the
// up panel, and a panel is one block of the next GEMM's rows, so only FP8 leaves the registers.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/quantize/block_fp8.cuh"

namespace ragtile::gpu {

template <class Tiling>
class GatedEpilogue : public Outbox<formats::E4M3, Tiling, plan::Gated> {
  using Fragment = ptx::Fragment<Tiling::kPanelColumns>;
  static constexpr int kRowValues = Tiling::kPanelColumns / ptx::kRowLanes;
  static_assert(Tiling::kPanelColumns == formats::Fp8Rows::kBlockColumns);

 public:
  using Parameters = GatedParameters;

  __device__ GatedEpilogue(const Parameters& parameters, Staging<Tiling>& staging)
      : GatedEpilogue::Outbox(parameters, staging), output_(parameters.output) {}

  __device__ __forceinline__ void store(Fragment (&sums)[plan::kPanels], Destination to) const {
    if (to.rows == 0) return;
    const plan::GemmProblem& problem = this->parameters_.problem;
    to.column /= plan::kPanels;
    if (problem.bias.present()) {
      add_bias(sums[0], problem.bias, to.group, to.column);
      add_bias(sums[1], problem.bias, to.group, to.column + problem.out.columns);
    }
    float rows[2][kRowValues];
    // Two copies, so that neither asks for the activation at every element.
    if (output_.gating.exact_gelu) {
      apply<true>(sums, rows);
    } else {
      apply<false>(sums, rows);
    }
    this->wait_for_staging();
    stage(rows[0], ptx::fresh_lane() / ptx::kRowLanes, to);
    stage(rows[1], ptx::fresh_lane() / ptx::kRowLanes + plan::kWarpRows / 2, to);
    this->send(to);
  }

 private:
  // The separate steps pass BF16, and this must give their bits.
  static __device__ __forceinline__ float2 rounded(float first, float second) {
    using Half = formats::BFloat16;
    return ptx::unpack_halves<Half>(ptx::pack_halves<Half>(first, second));
  }

  template <bool kExactGelu>
  __device__ __forceinline__ void apply(const Fragment (&sums)[plan::kPanels],
                                        float (&rows)[2][kRowValues]) const {
    plan::Gating gating = output_.gating;
    gating.exact_gelu = kExactGelu;
#pragma unroll
    for (int pair = 0; pair < kRowValues; ++pair) {
      const int half = pair % 2;
      const int i = pair / 2 * 2;
      const float2 gate = rounded(sums[0].in_row(half, i), sums[0].in_row(half, i + 1));
      const float2 up = rounded(sums[1].in_row(half, i), sums[1].in_row(half, i + 1));
      const float2 gated = rounded(gating.apply({gate.x, up.x}), gating.apply({gate.y, up.y}));
      rows[half][i] = gated.x;
      rows[half][i + 1] = gated.y;
    }
  }

  __device__ __forceinline__ void stage(float (&values)[kRowValues], int row,
                                        const Destination& to) const {
    const auto [scale, codes] = to_block_fp8(values, team_largest<ptx::kRowLanes>(values));
    const int member = ptx::fresh_lane() % ptx::kRowLanes;
    if (member == 0 && row < to.rows) {
      *output_.scales.at<formats::Float32>(0, to.row + row, to.column / plan::kSliceDepth) = scale;
    }
#pragma unroll
    for (int chunk = 0; chunk < codes.kWords; ++chunk) {
      auto* pairs =
          reinterpret_cast<uint16_t*>(this->staging_.boxes[0].bytes + ptx::swizzled(row, chunk));
      pairs[member] = static_cast<uint16_t>(codes.words[chunk]);
      pairs[member + ptx::kRowLanes] = static_cast<uint16_t>(codes.words[chunk] >> 16);
    }
  }

  const plan::GatedOutput& output_;
};

}  // namespace ragtile::gpu
