// The table of formats as data, and the way from run-time tags to types.
#pragma once

#include <array>

#include "core/error.hpp"
#include "formats/pairs.hpp"

namespace ragtile::formats {

struct FormatInfo {
  ragtile_format id;
  const char* name;
  int block_rows;
  int block_columns;
  int elements_per_byte;
  ragtile_dtype data_dtype;
  ragtile_dtype scale_dtype;
  bool has_global_scale;
  bool has_zero_points;  // which are optional. Its scales may then have any float type.
  bool has_search;
};

inline constexpr auto kFormatTable = std::apply(
    []<class... Format>(Format...) {
      return std::array{
          FormatInfo{Format::kId, Format::kName, Format::kBlockRows, Format::kBlockColumns,
                     Format::Element::kPerByte, Format::Element::kDtype, Format::Scale::kDtype,
                     Format::kHasGlobalScale, HasZeroPoints<Format>, Searchable<Format>}...};
    },
    Formats{});

inline const FormatInfo& info_of(ragtile_format format) {
  for (const FormatInfo& info : kFormatTable) {
    if (info.id == format) return info;
  }
  fail(RAGTILE_INVALID_VALUE, "format is ", static_cast<int>(format),
       "; it must be a RAGTILE_FORMAT value that is quantized");
}

inline const char* name_of(ragtile_format format) {
  if (format == Fp8PerToken::kId) return Fp8PerToken::kName;
  return format == BFloat16::kId ? BFloat16::kName : info_of(format).name;
}

}  // namespace ragtile::formats

namespace ragtile {

// Calls `visit` with a value of the format's type.
template <class Visitor>
void visit_format(ragtile_format format, Visitor visit) {
  const ragtile_format id = formats::info_of(format).id;
  std::apply([&](auto... each) { ((each.kId == id ? visit(each) : void()), ...); },
             formats::Formats{});
}

template <class Visitor>
void visit_format_and_float(ragtile_format format, ragtile_dtype dtype, Visitor visit) {
  visit_format(format, [&](auto format_tag) {
    visit_float(dtype, [&](auto float_tag) { visit(format_tag, float_tag); });
  });
}

}  // namespace ragtile
