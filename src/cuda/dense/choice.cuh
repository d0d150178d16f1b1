// A router's choice for one token, by one warp. Lane i holds experts i, i + 32 and so on.
#pragma once

#include "cuda/common/grid.cuh"
#include "cuda/dense/quotient.cuh"
#include "cuda/ptx/convert.cuh"
#include "ops/dense/route.hpp"

namespace ragtile::gpu {

template <int kEach>
class WarpChoice {
  using Floats = float[kEach];
  using Keys = uint32_t[kEach];

 public:
  // It may come before the wait for the previous kernel.
  __device__ __forceinline__ WarpChoice(const Choice& choice, uint32_t token)
      : choice_(choice),
        ids_(choice.ids.at<int32_t>(0, token, 0)),
        weights_(choice.weights.at<float>(0, token, 0)),
        logits_(choice.logits.at<float>(0, token, 0)) {}

  // Does not wait for its loads.
  __device__ __forceinline__ void load_biases() {
    bias_.load(choice_.bias);
    choice_bias_.load(choice_.choice_bias);
  }

  // From the logits in global memory, which other blocks of this kernel may have written.
  __device__ __forceinline__ void choose() const {
    choose([&](uint32_t expert) { return __ldcg(logits_ + expert); });
  }

  // One warp runs this alone, so its time is that of its instructions, and above all its branches.
  __device__ __forceinline__ void choose(auto logit_of) const {
    Floats logits;
#pragma unroll
    for (int i = 0; i < kEach; ++i) logits[i] = logit_of(readable(i, choice_.experts()));
    bias_.add_to(logits, choice_.bias);
    Keys keys;
    find_keys(logits, keys);
    Floats scores;
    score(logits, keys, scores);
    if (!choice_.ranks_by_logits() || choice_.limits_groups()) steer(scores, keys);
    mark_best(keys);
    write_marked(keys, scores);
  }

 private:
  // A value for each of the lane's experts, which stays as it was stored until it is needed.
  class Bias {
   public:
    __device__ __forceinline__ void load(const View& view) {
      if (!view.present()) return;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const uint32_t expert = readable(i, view.columns);
        bits_[i] = view.dtype == RAGTILE_DTYPE_FLOAT32 ? *view.at<uint32_t>(0, 0, expert)
                                                       : *view.at<uint16_t>(0, 0, expert);
      }
    }

    __device__ __forceinline__ void add_to(Floats& values, const View& view) const {
      if (!view.present()) return;
      visit_float(view.dtype, [&]<class Number>(Number) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if constexpr (sizeof(Number) == sizeof(float)) {
            values[i] += float_of(bits_[i]);
          } else {
            values[i] += ptx::unpack_halves<Number>(bits_[i]).x;
          }
        }
      });
    }

   private:
    Keys bits_ = {};
  };

  static __device__ uint32_t expert(int i) { return i * kWarpThreads + ptx::lane(); }
  static __device__ uint32_t readable(int i, uint32_t experts) {
    return ::min(expert(i), experts - 1);
  }

  // As Choice::key_of. A GPU's sum has one zero and one NaN, which is positive and the greatest.
  static __device__ __forceinline__ uint32_t key_of(float value) {
    const uint32_t bits = bits_of(__fadd_rn(value, 0));
    return bits ^ (static_cast<int32_t>(bits) >> 31 | kFloatSign);
  }

  __device__ __forceinline__ void find_keys(const Floats& values, Keys& keys) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      keys[i] =
          ::min(key_of(values[i]), expert(i) < choice_.experts() ? UINT32_MAX : Choice::kLeftOut);
  }

  static __device__ __forceinline__ uint32_t greatest(const Keys& keys) {
    uint32_t own = keys[0];
#pragma unroll
    for (const uint32_t key : keys) own = ::max(own, key);
    return __reduce_max_sync(kAllLanes, own);
  }

  __device__ __forceinline__ void score(const Floats& logits, const Keys& keys,
                                        Floats& scores) const {
    if (choice_.is_sigmoid) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) scores[i] = __fdividef(1, 1 + __expf(-logits[i]));
      return;
    }
    const float top = Choice::value_of(greatest(keys));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      sum += scores[i] = __expf(keys[i] == Choice::kLeftOut ? -INFINITY : logits[i] - top);
    // Then only the scores' ratios matter.
    if (choice_.renormalizes && choice_.ranks_by_logits()) return;
    const float inverse = __fdividef(1, team_sum<kWarpThreads>(sum));
#pragma unroll
    for (float& each : scores) each *= inverse;
  }

  __device__ __forceinline__ void steer(const Floats& scores, Keys& keys) const {
    Floats values;
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = scores[i];
    choice_bias_.add_to(values, choice_.choice_bias);
    Keys steered;
    find_keys(values, steered);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = choice_.ranks_by_logits() ? keys[i] : steered[i];
    if (choice_.limits_groups()) leave_out_groups(steered, keys);
  }

  // Lane g finds the key of group g.
  __device__ __forceinline__ void leave_out_groups(const Keys& steered, Keys& keys) const {
    const uint32_t size = small_quotient(choice_.experts(), choice_.groups);
    uint2 two_best = {};
#pragma unroll 1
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
      const bool has_best = __ballot_sync(kAllLanes, first == best) >> ptx::lane() == 1;
      const uint32_t next = __reduce_max_sync(kAllLanes, has_best ? second : first);
      if (ptx::lane() == group) two_best = {best, next};
    }
    const uint32_t own = ptx::lane() < choice_.groups
                             ? key_of(Choice::value_of(two_best.x) + Choice::value_of(two_best.y))
                             : Choice::kLeftOut;
    int better = 0;
#pragma unroll 4
    for (int group = 0; group < choice_.groups; ++group) {
      const uint32_t other = __shfl_sync(kAllLanes, own, group);
      better += other > own || (other == own && group < ptx::lane()) ? 1 : 0;
    }
    const uint32_t open = __ballot_sync(kAllLanes, better < choice_.top_groups);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if ((open >> small_quotient(readable(i, choice_.experts()), size) & 1) == 0)
        keys[i] = Choice::kLeftOut;
    }
  }

  [[nodiscard]] __device__ bool is_marked(uint32_t key) const { return key - 1 < choice_.top_k(); }

  // A chosen expert's key becomes its place, from 1, which is less than any key that is still open.
  // Ties are rare, so a first attempt leaves out the second reduction that they need.
  __device__ __forceinline__ void mark_best(Keys& keys) const {
    Keys untied;
#pragma unroll
    for (int i = 0; i < kEach; ++i) untied[i] = keys[i];
    uint32_t best = 0;
#pragma unroll 1
    for (uint32_t place = 1; place <= choice_.top_k(); ++place) {
      best = greatest(untied);
#pragma unroll
      for (uint32_t& key : untied) key = key == best ? place : key;
    }
    uint32_t marked = 0;
#pragma unroll
    for (const uint32_t key : untied) marked += is_marked(key) ? 1 : 0;
    if (__reduce_add_sync(kAllLanes, marked) != choice_.top_k() || best <= choice_.top_k())
      return mark_among_ties(keys);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = untied[i];
  }

  __device__ __forceinline__ void mark_among_ties(Keys& keys) const {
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
  }

  __device__ __forceinline__ void write_marked(const Keys& keys, const Floats& scores) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      sum += is_marked(keys[i]) ? scores[i] : 0;
      if (is_marked(keys[i])) ids_[keys[i] - 1] = static_cast<int32_t>(expert(i));
    }
    const float factor = choice_.factor(team_sum<kWarpThreads>(sum));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (is_marked(keys[i])) weights_[keys[i] - 1] = scores[i] * factor;
    }
  }

  const Choice& choice_;
  int32_t* ids_;
  float* weights_;
  const float* logits_;
  Bias bias_;
  Bias choice_bias_;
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
