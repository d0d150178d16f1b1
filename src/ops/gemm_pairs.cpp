#include "ops/gemm_pairs.hpp"

#include <vector>

namespace ragtile {
namespace {

// The distinct formats on one side of the pairs that `keep` accepts, as "x, y or z".
template <class Keep>
std::string list_formats(ragtile_format FormatPair::* side, Keep keep) {
  std::vector<ragtile_format> found;
  for (const FormatPair& pair : kGemmPairs) {
    if (keep(pair) && std::ranges::count(found, pair.*side) == 0) found.push_back(pair.*side);
  }
  std::string names;
  for (const ragtile_format format : found) {
    names += names.empty() ? "" : format == found.back() ? " or " : ", ";
    names += formats::name_of(format);
  }
  return names;
}

ragtile_format first_row_format(ragtile_format weights, std::string_view name,
                                ragtile_status status) {
  const auto* pair = std::ranges::find(kGemmPairs, weights, &FormatPair::b);
  if (pair != kGemmPairs.end()) return pair->a;
  fail(status, name, " has format ", formats::name_of(weights), "; it must be ",
       list_formats(&FormatPair::b, [](FormatPair) { return true; }));
}

std::string list_row_formats(ragtile_format weights) {
  return list_formats(&FormatPair::a, [&](FormatPair pair) { return pair.b == weights; });
}

}  // namespace

void require_gemm_pair(FormatPair pair, ragtile_status status) {
  if (multiplies(pair)) return;
  first_row_format(pair.b, "b", status);
  fail(status, "a has format ", formats::name_of(pair.a), "; with b in ", formats::name_of(pair.b),
       " it must be ", list_row_formats(pair.b),
       multiplies({formats::Fp8PerToken::kId, pair.b})
           ? "; fp8_per_token is fp8_1x128 with one scale for each row"
           : "");
}

ragtile_format row_format_for(ragtile_format weights, std::string_view name,
                              ragtile_format wanted) {
  const ragtile_format usual = first_row_format(weights, name, RAGTILE_INVALID_VALUE);
  if (wanted == ragtile_format{}) return usual;
  if (multiplies({wanted, weights})) return wanted;
  const std::string able =
      list_formats(&FormatPair::b, [&](FormatPair pair) { return pair.a == wanted; });
  require(!able.empty(), "activation_format is ", static_cast<int>(wanted), "; with ", name, " in ",
          formats::name_of(weights), " it must be ", list_row_formats(weights));
  fail(RAGTILE_INVALID_VALUE, "activation_format is '", formats::name_of(wanted), "', but ", name,
       " has format ", formats::name_of(weights), "; only weights in ", able,
       " take such activations");
}

}  // namespace ragtile
