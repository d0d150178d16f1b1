// A router's choice for one token, by one warp. Lane i holds experts i, i + 32 and so on.
#pragma once

#include "cuda/common/grid.cuh"
#include "cuda/dense/quotient.cuh"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {

template <int kEach>
class WarpChoice {
  using Floats = float[kEach];
  using Keys = uint32_t[kEach];

 public:
  __device__ explicit WarpChoice(const Choice& choice) : choice_(choice) {}

  // It is apart from `choose`, so that its latency can be hidden.
  __device__ __forceinline__ void load_biases() {
    load_optional(choice_.bias, bias_);
    load_optional(choice_.choice_bias, choice_bias_);
  }

  // From the logits in global memory, which other blocks of this kernel may have written.
  __device__ __forceinline__ void choose(uint32_t token) const {
    const float* const row = choice_.logits.at<float>(0, token, 0);
    choose(token, [&](uint32_t expert) { return __ldcg(row + expert); });
  }

  __device__ __forceinline__ void choose(uint32_t token, auto logit_of) const {
    Floats logits;
#pragma unroll
    for (int i = 0; i < kEach; ++i) logits[i] = logit_of(readable(i)) + bias_[i];
    Keys keys;
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = key_of(i, logits[i]);
    Floats scores;
    score(logits, keys, scores);
    if (!choice_.ranks_by_logits() || choice_.limits_groups()) {
      Keys steered;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        steered[i] = key_of(i, scores[i] + choice_bias_[i]);
        if (!choice_.ranks_by_logits()) keys[i] = steered[i];
      }
      if (choice_.limits_groups()) leave_out_groups(steered, keys);
    }
    write_best(token, keys, scores);
  }

 private:
  static __device__ uint32_t expert(int i) { return i * kWarpThreads + ptx::lane(); }
  [[nodiscard]] __device__ uint32_t readable(int i) const {
    return ::min(expert(i), choice_.experts() - 1U);
  }
  [[nodiscard]] __device__ uint32_t key_of(int i, float value) const {
    return expert(i) < choice_.experts() ? Choice::key_of(value) : Choice::kLeftOut;
  }

  static __device__ __forceinline__ uint32_t greatest(const Keys& keys) {
    uint32_t own = keys[0];
#pragma unroll
    for (const uint32_t key : keys) own = ::max(own, key);
    return __reduce_max_sync(kAllLanes, own);
  }

  __device__ __forceinline__ void load_optional(const View& view, Floats& values) const {
    if (!view.present()) return;
    visit_float(view.dtype, [&]<class Number>(Number) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] = view.at<Number>(0, 0, readable(i))->value();
    });
  }

  __device__ __forceinline__ void score(const Floats& logits, const Keys& keys,
                                        Floats& scores) const {
    if (choice_.is_sigmoid) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) scores[i] = __fdividef(1, 1 + expf(-logits[i]));
      return;
    }
    const float top = Choice::value_of(greatest(keys));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      sum += scores[i] = keys[i] == Choice::kLeftOut ? 0 : expf(logits[i] - top);
    // Then only the scores' ratios matter.
    if (choice_.renormalizes && choice_.ranks_by_logits()) return;
    const float inverse = __fdividef(1, team_sum<kWarpThreads>(sum));
#pragma unroll
    for (float& each : scores) each *= inverse;
  }

  // Lane g finds the key of group g.
  __device__ __forceinline__ void leave_out_groups(const Keys& steered, Keys& keys) const {
    const uint32_t size = choice_.experts() / choice_.groups;
    uint32_t own = Choice::kLeftOut;
#pragma unroll 4
    for (int group = 0; group < choice_.groups; ++group) {
      uint32_t first = Choice::kLeftOut;
      uint32_t second = Choice::kLeftOut;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const uint32_t key = expert(i) - group * size < size ? steered[i] : Choice::kLeftOut;
        second = ::max(second, ::min(first, key));
        first = ::max(first, key);
      }
      const uint32_t best = __reduce_max_sync(kAllLanes, first);
      const bool has_best = ptx::lane() == __ffs(__ballot_sync(kAllLanes, first == best)) - 1;
      const uint32_t next = __reduce_max_sync(kAllLanes, has_best ? second : first);
      if (ptx::lane() == group)
        own = Choice::key_of(Choice::value_of(best) + Choice::value_of(next));
    }
    int better = 0;
#pragma unroll 4
    for (int group = 0; group < choice_.groups; ++group) {
      const uint32_t other = __shfl_sync(kAllLanes, own, group);
      better += other > own || (other == own && group < ptx::lane()) ? 1 : 0;
    }
    const uint32_t open = __ballot_sync(kAllLanes, better < choice_.top_groups);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if ((open >> small_quotient(readable(i), size) & 1) == 0) keys[i] = Choice::kLeftOut;
    }
  }

  __device__ __forceinline__ void write_best(uint32_t token, Keys& keys,
                                             const Floats& scores) const {
    // A chosen expert's key becomes its place, which is less than any expert's that is still open.
#pragma unroll 1
    for (uint32_t place = 1; place <= choice_.top_k(); ++place) {
      const uint32_t best = greatest(keys);
      uint32_t own = UINT32_MAX;
#pragma unroll
      for (int i = kEach - 1; i >= 0; --i) own = keys[i] == best ? expert(i) : own;
      const uint32_t chosen = __reduce_min_sync(kAllLanes, own);
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = expert(i) == chosen ? place : keys[i];
    }
    const auto is_chosen = [&](int i) { return keys[i] - 1 < choice_.top_k(); };
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum += is_chosen(i) ? scores[i] : 0;
    const float factor = choice_.factor(team_sum<kWarpThreads>(sum));
    int32_t* const ids = choice_.ids.at<int32_t>(0, token, 0);
    float* const weights = choice_.weights.at<float>(0, token, 0);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!is_chosen(i)) continue;
      ids[keys[i] - 1] = static_cast<int32_t>(expert(i));
      weights[keys[i] - 1] = scores[i] * factor;
    }
  }

  const Choice& choice_;
  Floats bias_ = {};
  Floats choice_bias_ = {};
};

// Calls `visit.operator()<kEach>()` for the narrowest WarpChoice that holds the experts.
template <int kEach = 1, class Visitor>
void visit_experts_each(int32_t experts, Visitor visit) {
  if constexpr (kEach * kWarpThreads < RAGTILE_MAX_ROUTER_EXPERTS) {
    if (experts > kEach * kWarpThreads)
      return visit_experts_each<max(2 * kEach, 4)>(experts, visit);
  }
  visit.template operator()<kEach>();
}

}  // namespace ragtile::gpu
