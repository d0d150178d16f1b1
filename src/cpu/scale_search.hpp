// The searches of formats/scale_search.hpp, with a GPU's threads along the lanes of a vector. Each
// lane does the same operations in the same order, and so makes the same choice.
#pragma once

#include <algorithm>

#include "formats/scale_search.hpp"

namespace ragtile::cpu {

constexpr int kSearchLanes = 16;
constexpr int kSearchColumns = kSearchLanes * formats::kSearchVectorLength;

// Replaces the usual scales of the blocks in kSearchColumns values with better ones.
template <class Format>
class LaneSearch {
  using Scale = typename Format::Scale;
  static constexpr int kLength = formats::kSearchVectorLength;
  static constexpr int kLanesInBlock = Format::kBlockColumns / kLength;

  template <class Value>
  using Lanes = Value[kSearchLanes];

 public:
  static constexpr int kBlocks = kSearchLanes / kLanesInBlock;

  // Without `importance`, all values count the same.
  LaneSearch(const float* values, const float* importance, Scale* scales,
             formats::ScaleContext context)
      : scales_(scales), context_(context) {
    transpose(values, values_);
    importance != nullptr ? transpose(importance, importance_)
                          : void(std::fill_n(importance_[0], kSearchColumns, 1.0F));
    Lanes<float> effective;
    for_each_lane([&](int lane) {
      effective[lane] = Format::effective_scale(scales[lane / kLanesInBlock], context);
    });
    for_each_lane([&](int lane) {
      can_search_[lane] = formats::can_search_near(effective[lane]);
      const float inverse = 1 / effective[lane];
      energy_[lane] = sum_of_squares(lane, [&](int i) {
        float& value = values_[i][lane];
        return value = (formats::HasZeroPoints<Format> ? value : fabsf(value)) * inverse;
      });
    });
    add_over_blocks(energy_);
  }

  void search_codes() {
    Lanes<int32_t> is_close;
    for_each_lane([&](int lane) { usual_codes_[lane] = scales_[lane / kLanesInBlock].code; });
    for_each_lane([&](int lane) {
      is_close[lane] = std::same_as<Scale, formats::E4M3> &&
                       value_of(candidate(lane, 0)) >= formats::E4M3::kLeastNormal;
    });
    if constexpr (std::same_as<Scale, formats::E4M3>)
      search_codes<3>([&](int lane) { return is_close[lane]; });
    search_codes<1>([&](int lane) { return 1 - is_close[lane]; });
  }

  // Each stage takes all the candidates, since they do not wait for each other.
  void search_grids(const formats::Reach* reaches) {
    using formats::Int4;
    constexpr int kUsual = 4;
    constexpr int kCandidates = 24;
    Lanes<float> below, above, inverse_usual;
    for_each_lane([&](int lane) {
      below[lane] = reaches[lane / kLanesInBlock].below;
      above[lane] = reaches[lane / kLanesInBlock].above;
      inverse_usual[lane] = 1 / scales_[lane / kLanesInBlock].scale;
    });
    Lanes<float> scales[kCandidates], zeros[kCandidates], ratios[kCandidates],
        inverses[kCandidates], errors[kCandidates];
    const auto span = [&](int index, bool symmetric) {
      const float factor = static_cast<float>(64 + kUsual - index) / 64;
      for_each_lane([&](int lane) {
        const Scale grid = Scale::spanning({below[lane] * factor, above[lane] * factor}, symmetric);
        scales[index][lane] = grid.scale;
        zeros[index][lane] = grid.zero;
        ratios[index][lane] = grid.scale * inverse_usual[lane];
        inverses[index][lane] = 1 / ratios[index][lane];
      });
    };
    for (int index = 0; index < kCandidates; ++index)
      context_.symmetric ? span(index, true) : span(index, false);
    for (int index = 0; index < kCandidates; ++index) {
      for_each_lane([&](int lane) {
        const float zero = zeros[index][lane];
        errors[index][lane] = sum_of_squares(lane, [&](int i) {
          const float code = Int4::biased_code(fmaf(values_[i][lane], inverses[index][lane], zero));
          return fmaf((Int4::kRounder + zero) - code, ratios[index][lane], values_[i][lane]);
        });
      });
    }
    choose(errors, kUsual, can_search_,
           [&](int lane, int index) { return Scale{scales[index][lane], zeros[index][lane]}; });
  }

 private:
  static void for_each_lane(auto visit) {
#pragma omp simd
    for (int lane = 0; lane < kSearchLanes; ++lane) visit(lane);
  }

  static void transpose(const float* from, Lanes<float>* to) {
    for_each_lane([&](int lane) {
#pragma GCC unroll 16
      for (int i = 0; i < kLength; ++i) to[i][lane] = from[lane * kLength + i];
    });
  }

  [[nodiscard]] float sum_of_squares(int lane, auto value_at) const {
    float sum = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kLength; ++i) {
      const float value = value_at(i);
      sum = fmaf(value * importance_[i][lane], value, sum);
    }
    return sum;
  }

  // In pairs. Each lane gets its block's total.
  static void add_over_blocks(Lanes<float>& sums) {
#pragma GCC unroll 3
    for (int step = 1; step < kLanesInBlock; step *= 2) {
      Lanes<float> others;
#pragma GCC unroll 16
      for (int lane = 0; lane < kSearchLanes; ++lane) others[lane] = sums[lane ^ step];
      for_each_lane([&](int lane) { sums[lane] += others[lane]; });
    }
  }

  // Gives the blocks of the lanes that are `served` their candidate with the least error.
  template <int kCandidates>
  void choose(Lanes<float> (&errors)[kCandidates], int usual, const Lanes<int32_t>& served,
              auto scale_of) {
    for (auto& each : errors) add_over_blocks(each);
    Lanes<float> least;
    Lanes<int32_t> best;
    for_each_lane([&](int lane) {
      errors[usual][lane] =
          formats::SquaredErrors<kLength, int>::less_margin(errors[usual][lane], energy_[lane]);
      least[lane] = float_of(kFloatInfinity);
      best[lane] = usual;
    });
    for (int index = 0; index < kCandidates; ++index) {
      for_each_lane([&](int lane) {
        best[lane] = errors[index][lane] < least[lane] ? index : best[lane];
        least[lane] = min(errors[index][lane], least[lane]);
      });
    }
    for (int lane = 0; lane < kSearchLanes; lane += kLanesInBlock) {
      if (served[lane]) scales_[lane / kLanesInBlock] = scale_of(lane, best[lane]);
    }
  }

  [[nodiscard]] int candidate(int lane, int index) const {
    const int code = usual_codes_[lane] + index - Format::kSearchedCodes.below;
    return min(max(code, 1), Scale::kNan - 1);
  }

  static float value_of(int code) { return Scale{static_cast<uint8_t>(code)}.value(); }

  // For the lanes that it `serves`. Each kGroup candidates share a rounder.
  template <int kGroup>
  void search_codes(auto serves) {
    using formats::E2M1;
    constexpr formats::SearchedCodes kCodes = Format::kSearchedCodes;
    constexpr int kCandidates = kCodes.below + 1 + kCodes.above;
    Lanes<int32_t> served;
    for_each_lane([&](int lane) { served[lane] = can_search_[lane] & serves(lane); });
    if (std::ranges::count(served, 1) == 0) return;
    Lanes<float> inverse_usual, ratios[kCandidates], inverses[kCandidates], errors[kCandidates];
    for_each_lane([&](int lane) { inverse_usual[lane] = 1 / value_of(usual_codes_[lane]); });
    for (int index = 0; index < kCandidates; ++index) {
      for_each_lane([&](int lane) {
        ratios[index][lane] = value_of(candidate(lane, index)) * inverse_usual[lane];
        inverses[index][lane] = 1 / ratios[index][lane];
      });
    }
    for (int first = 0; first < kCandidates; first += kGroup) {
      for_each_lane([&](int lane) {
        const float limit = ratios[first][lane] * E2M1::kQuotientLimit;
        float sums[kGroup] = {};
#pragma GCC unroll 16
        for (int i = 0; i < kLength; ++i) {
          const float x = min(values_[i][lane], limit);
          const float rounder = E2M1::rounder(x, inverses[first + kGroup / 2][lane]);
#pragma GCC unroll 3
          for (int member = 0; member < kGroup; ++member) {
            const float rounded = fmaf(x, inverses[first + member][lane], rounder) - rounder;
            const float error = fmaf(-rounded, ratios[first + member][lane], values_[i][lane]);
            sums[member] = fmaf(error * importance_[i][lane], error, sums[member]);
          }
        }
#pragma GCC unroll 3
        for (int member = 0; member < kGroup; ++member) errors[first + member][lane] = sums[member];
      });
    }
    choose(errors, kCodes.below, served, [&](int lane, int index) {
      return Scale{static_cast<uint8_t>(candidate(lane, index))};
    });
  }

  alignas(64) Lanes<float> values_[kLength];  // in units of the usual scale
  Lanes<float> importance_[kLength];
  Lanes<float> energy_;
  Lanes<int32_t> can_search_;
  Lanes<int32_t> usual_codes_;
  Scale* scales_;
  formats::ScaleContext context_;
};

}  // namespace ragtile::cpu
