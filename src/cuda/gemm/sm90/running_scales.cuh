// With one scale for each token, the tensor cores sum over all of K. The k blocks of a weight row
// may differ in their scale, which is a power of two. Its sums are then brought to the new one,
// which is exact and rare.
#pragma once

#include "cuda/gemm/decoders/to_e4m3.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ragtile::gpu::sm90 {

// The scales of a thread's sums in kProducts fragments, each of which has two weight rows. No
// wgmma may be in flight during a call.
template <class Decoder, int kProducts>
class RunningScales {
  static constexpr int kWeightRows = 2 * kProducts;
  static constexpr bool kAreConstant = Decoder::Format::kHasGlobalScale;
  // A k block further below the row's greatest could make its sums overflow. It is multiplied as
  // if it were only this far below, where it still counts for nothing.
  static constexpr int32_t kMostBelow = 64 << kFloatMantissaBits;

 public:
  // Prepares the sums for a k block. For a whole warp.
  template <int kRows>
  __device__ __forceinline__ void follow(const KBlockScales<Decoder> (&scales)[kWeightRows],
                                         ptx::Fragment<kRows>* sums) {
    if constexpr (!kAreConstant) {
      bool differs = false;
#pragma unroll
      for (int i = 0; i < kWeightRows; ++i)
        differs |= bits_of(Decoder::scale(scales[i])) != current_[i];
      if (!__any_sync(kAllLanes, differs)) return;
      const bool has_sums = ptx::uniform(current_[0] != 0);
      float ratios[kWeightRows];
#pragma unroll
      for (int i = 0; i < kWeightRows; ++i) {
        const float scale = Decoder::scale(scales[i]);
        const int32_t next = max(static_cast<int32_t>(bits_of(scale)), least_[i]);
        const int32_t ratio = current_[i] - next + static_cast<int32_t>(bits_of(1.0F));
        // A NaN must stay when the next k block comes.
        ratios[i] = float_of(max(ratio, 0)) + float_of(current_[i]) * 0;
        least_[i] = max(least_[i], next - kMostBelow);
        current_[i] = next;
      }
      if (has_sums) for_each(sums, [&](float& sum, int row, int) { sum *= ratios[row]; });
    }
  }

  // After the last k block. `token_scale(index)` counts as Fragment::in_row does.
  template <int kRows>
  __device__ __forceinline__ void apply(ptx::Fragment<kRows>* sums, auto token_scale) const {
    for_each(sums, [&](float& sum, int row, int index) {
      sum = __fmul_rn(kAreConstant ? sum : sum * float_of(current_[row]), token_scale(index));
    });
  }

 private:
  template <int kRows>
  static __device__ __forceinline__ void for_each(ptx::Fragment<kRows>* sums, auto visit) {
#pragma unroll
    for (int product = 0; product < kProducts; ++product) ptx::fence_operand(sums[product]);
#pragma unroll
    for (int i = 0; i < ptx::Fragment<kRows>::kSize; ++i) {
#pragma unroll
      for (int product = 0; product < kProducts; ++product)
        visit(sums[product].values[i], 2 * product + i / 2 % 2, i / 4 * 2 + i % 2);
    }
#pragma unroll
    for (int product = 0; product < kProducts; ++product) ptx::fence_operand(sums[product]);
  }

  int32_t current_[kWeightRows] = {};  // as bits
  int32_t least_[kWeightRows] = {};
};

}  // namespace ragtile::gpu::sm90
