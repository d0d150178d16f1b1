// The one table of which operand formats multiply, and which kernel family multiplies them.
//
// A backend has one overload for each family's tag and calls it through `visit_operand_formats`.
// So a row of the table that some backend cannot serve does not compile.
#pragma once

#include <algorithm>
#include <string>

#include "formats/table.hpp"

namespace ragtile {

// Both operands are FP8, and each k block's partial product is scaled and added in FP32.
struct BlockFp8Family {};

// The same, but each weight row has scales of its own. MXFP4 is first folded into E4M3.
struct RowScaledFp8Family {};

// The weights are decoded to BF16 in registers, and multiplied by BF16 rows.
struct Bf16RowsFamily {};

template <class RowFormat, class WeightFormat, class FamilyTag>
struct OperandFormats {
  using A = RowFormat;
  using B = WeightFormat;
  using Family = FamilyTag;
};

// The first row that names a weight format says how `moe` prepares its activations by default.
using GemmFamilies =
    std::tuple<OperandFormats<formats::Fp8_1x128, formats::Fp8_128x128, BlockFp8Family>,
               OperandFormats<formats::BFloat16, formats::Mxfp8, Bf16RowsFamily>,
               OperandFormats<formats::BFloat16, formats::Mxfp4, Bf16RowsFamily>,
               OperandFormats<formats::BFloat16, formats::Nvfp4, Bf16RowsFamily>,
               OperandFormats<formats::Fp8_1x128, formats::Fp8_1x128, RowScaledFp8Family>,
               OperandFormats<formats::Fp8_1x128, formats::Mxfp4, RowScaledFp8Family>>;

struct FormatPair {
  ragtile_format a;
  ragtile_format b;

  bool operator==(const FormatPair&) const = default;
};

template <class Operands>
constexpr FormatPair kPairOf{formats::kIdOf<typename Operands::A>,
                             formats::kIdOf<typename Operands::B>};

// The table as plain data.
inline constexpr auto kGemmPairs =
    std::apply([]<class... Operands>(Operands...) { return std::array{kPairOf<Operands>...}; },
               GemmFamilies{});

// Fails unless some family multiplies the pair, and names the formats that would do.
void require_gemm_pair(FormatPair pair, ragtile_status status = RAGTILE_INVALID_VALUE);

// The format of the rows that `moe` multiplies by these weights, which the caller knows as `name`.
// `wanted` is the caller's activation_format, or 0.
ragtile_format row_format_for(ragtile_format weights, std::string_view name, ragtile_format wanted);

// Calls `visit` with the pair's row of the table.
template <class Visitor>
void visit_operand_formats(FormatPair pair, Visitor visit) {
  const bool found = std::apply(
      [&]<class... Operands>(Operands... row) {
        return ((kPairOf<Operands> == pair && (visit(row), true)) || ...);
      },
      GemmFamilies{});
  if (!found) require_gemm_pair(pair);
}

}  // namespace ragtile
