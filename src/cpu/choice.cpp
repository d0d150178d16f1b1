#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "cpu/parallel.hpp"
#include "ops/dense/route.hpp"

namespace ragtile::cpu {
namespace {

using Floats = std::array<float, RAGTILE_MAX_ROUTER_EXPERTS>;
using Keys = std::array<uint32_t, RAGTILE_MAX_ROUTER_EXPERTS>;
using Indices = std::array<int32_t, RAGTILE_MAX_ROUTER_EXPERTS>;

float optional_at(const View& values, int32_t expert) {
  return values.present() ? load_float(values, 0, 0, expert) : 0;
}

// The indices of the keys, with those of the `wanted` greatest first and in order.
Indices best_first(const Keys& keys, int32_t count, int32_t wanted) {
  Indices order;
  std::iota(order.begin(), order.begin() + count, 0);
  std::partial_sort(
      order.begin(), order.begin() + wanted, order.begin() + count,
      [&](int32_t a, int32_t b) { return std::pair{keys[b], a} < std::pair{keys[a], b}; });
  return order;
}

void score(const Choice& choice, std::span<const float> logits, std::span<float> scores) {
  if (choice.is_sigmoid) {
    std::ranges::transform(logits, scores.begin(), Choice::sigmoid);
    return;
  }
  const float greatest = std::ranges::max(logits, {}, Choice::key_of);
  std::ranges::transform(logits, scores.begin(),
                         [&](float logit) { return expf(logit - greatest); });
  const float sum = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& each : scores) each /= sum;
}

// `steered` is the keys of the scores with their choice bias.
void leave_out_groups(const Choice& choice, const Keys& steered, Keys& keys) {
  const int64_t size = choice.experts() / choice.groups;
  Keys of_groups;
  for (int32_t group = 0; group < choice.groups; ++group) {
    uint32_t first = Choice::kLeftOut;
    uint32_t second = Choice::kLeftOut;
    for (const uint32_t key : std::span(steered).subspan(group * size, size)) {
      second = max(second, min(first, key));
      first = max(first, key);
    }
    of_groups[group] = Choice::key_of(Choice::value_of(first) + Choice::value_of(second));
  }
  const Indices order = best_first(of_groups, choice.groups, choice.top_groups);
  for (int32_t place = choice.top_groups; place < choice.groups; ++place)
    std::fill_n(&keys[order[place] * size], size, Choice::kLeftOut);
}

void choose(const Choice& choice, int32_t token) {
  const int32_t experts = choice.experts();
  Floats logits;
  for (int32_t expert = 0; expert < experts; ++expert)
    logits[expert] = *choice.logits.at<float>(0, token, expert) + optional_at(choice.bias, expert);
  Floats scores;
  score(choice, std::span(logits).first(experts), std::span(scores).first(experts));
  Keys steered;
  Keys keys;
  for (int32_t expert = 0; expert < experts; ++expert) {
    steered[expert] = Choice::key_of(scores[expert] + optional_at(choice.choice_bias, expert));
    keys[expert] = choice.ranks_by_logits() ? Choice::key_of(logits[expert]) : steered[expert];
  }
  if (choice.limits_groups()) leave_out_groups(choice, steered, keys);

  const Indices order = best_first(keys, experts, choice.top_k());
  float sum = 0;
  for (int32_t place = 0; place < choice.top_k(); ++place) sum += scores[order[place]];
  for (int32_t place = 0; place < choice.top_k(); ++place) {
    *choice.ids.at<int32_t>(0, token, place) = order[place];
    *choice.weights.at<float>(0, token, place) = scores[order[place]] * choice.factor(sum);
  }
}

}  // namespace

// Nothing here gains from wider vectors.
void run(const Choice& choice, InstructionSet) {
  constexpr int kTokensPerTurn = 32;
  parallel_for(InstructionSet::kBaseline, choice.logits.rows, kTokensPerTurn,
               [&](int64_t token) { choose(choice, static_cast<int32_t>(token)); });
}

}  // namespace ragtile::cpu
