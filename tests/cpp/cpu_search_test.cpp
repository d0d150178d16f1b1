// The CPU's search for scales must choose what the code of a GPU's threads does.
#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <random>

#include "cpu/scale_search.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

using Columns = std::array<float, cpu::kSearchColumns>;

template <class Format>
void expect_choices_of_threads(const Columns& values, const Columns& importance,
                               formats::ScaleContext context) {
  using Search = cpu::LaneSearch<Format>;
  constexpr int kWidth = Format::kBlockColumns;
  typename Format::Scale actual[Search::kBlocks];
  typename Format::Scale expected[Search::kBlocks];
  formats::Reach reaches[Search::kBlocks];
  for (int block = 0; block < Search::kBlocks; ++block) {
    const float* const own = &values[block * kWidth];
    const float* const weights = &importance[block * kWidth];
    const auto [least, most] = std::minmax_element(own, own + kWidth);
    const formats::Reach reach = reaches[block] = {max(-*least, 0.0F), max(*most, 0.0F)};
    if constexpr (formats::HasZeroPoints<Format>) {
      actual[block] = Format::Scale::spanning(reach, context.symmetric);
      expected[block] = formats::searched_grid<kWidth>(actual[block], reach, context.symmetric, own,
                                                       weights, std::identity{});
    } else {
      actual[block] = formats::block_scale<Format>(max(reach.below, reach.above), context);
      expected[block] = formats::searched_scale<Format, kWidth>(actual[block], context, own,
                                                                weights, std::identity{});
    }
  }
  Search search(values.data(), importance.data(), actual, context);
  if constexpr (formats::HasZeroPoints<Format>) {
    search.search_grids(reaches);
  } else {
    search.search_codes();
  }
  using Bytes = std::array<uint8_t, sizeof actual>;
  EXPECT_EQ(std::bit_cast<Bytes>(actual), std::bit_cast<Bytes>(expected)) << Format::kName;
}

TEST(CpuSearch, ChoosesAsTheThreadsOfAGpu) {
  std::mt19937 random(9);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 200; ++trial) {
    Columns values;
    Columns importance;
    // Some of NVFP4's scales are subnormal or zero, and some trials are near FP32's limits.
    const int exponent = trial % 10 == 0 ? trial - 120 : 0;
    for (int i = 0; i < cpu::kSearchColumns; ++i) {
      values[i] = std::ldexp(normal(random), exponent - i / 16 * (trial % 3));
      importance[i] = trial % 4 == 0 ? 1 : std::pow(normal(random), 4.0F);
    }
    for (const formats::FormatInfo& format : formats::kFormatTable) {
      visit_format(format.id, [&]<class Format>(Format) {
        if constexpr (formats::Searchable<Format>)
          expect_choices_of_threads<Format>(values, importance,
                                            {.global_scale = 0.003F, .symmetric = trial % 2 == 0});
      });
    }
  }
}

}  // namespace
}  // namespace ragtile
