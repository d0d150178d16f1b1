// The pairs of operand formats that multiply. Each backend calls its kernels through `visit_pair`,
// so a row of the table that one cannot serve does not compile.
#pragma once

#include <algorithm>
#include <string>

#include "formats/table.hpp"

namespace ragtile {

struct FormatPair {
  ragtile_format a;
  ragtile_format b;

  bool operator==(const FormatPair&) const = default;
};

inline constexpr auto kGemmPairs = std::apply(
    []<class... Pair>(Pair...) {
      return std::array{FormatPair{Pair::Rows::kId, Pair::Weights::kId}...};
    },
    formats::Pairs{});

inline bool multiplies(FormatPair pair) { return std::ranges::count(kGemmPairs, pair) > 0; }

// Fails unless the pair multiplies, and names the formats that would do.
void require_gemm_pair(FormatPair pair, ragtile_status status = RAGTILE_INVALID_VALUE);

// The format of the rows that `moe` multiplies by these weights, which the caller knows as `name`.
// `wanted` is the caller's activation_format, or 0.
ragtile_format row_format_for(ragtile_format weights, std::string_view name, ragtile_format wanted);

// Calls `visit` with a value of each of the pair's types.
template <class Visitor>
void visit_pair(FormatPair pair, Visitor visit) {
  const bool found = std::apply(
      [&]<class... Rows, class... Weights>(formats::Pair<Rows, Weights>...) {
        return ((pair == FormatPair{Rows::kId, Weights::kId} && (visit(Rows{}, Weights{}), true)) ||
                ...);
      },
      formats::Pairs{});
  if (!found) require_gemm_pair(pair);
}

}  // namespace ragtile
