// The one table of formats, and the way from run-time tags to types. Python reads the same table.
#pragma once

#include <array>
#include <tuple>
#include <utility>

#include "core/error.hpp"
#include "formats/formats.hpp"

namespace ragtile::formats {

template <class Format>
struct Entry {
  using Type = Format;
  ragtile_format id;
  const char* name;
};

inline constexpr std::tuple kEntries{
    Entry<Fp8_1x128>{RAGTILE_FORMAT_FP8_1X128, "fp8_1x128"},
    Entry<Fp8_128x128>{RAGTILE_FORMAT_FP8_128X128, "fp8_128x128"},
    Entry<Mxfp8>{RAGTILE_FORMAT_MXFP8, "mxfp8"},
    Entry<Mxfp4>{RAGTILE_FORMAT_MXFP4, "mxfp4"},
    Entry<Nvfp4>{RAGTILE_FORMAT_NVFP4, "nvfp4"},
};

// A GEMM's rows may also be plain BF16, which has no blocks.
inline constexpr Entry<BFloat16> kPlainRows{RAGTILE_FORMAT_BFLOAT16, "bfloat16"};

template <class Format>
constexpr ragtile_format kIdOf = std::get<Entry<Format>>(kEntries).id;

template <>
inline constexpr ragtile_format kIdOf<BFloat16> = kPlainRows.id;

struct FormatInfo {
  ragtile_format id;
  const char* name;
  int block_rows;
  int block_columns;
  int elements_per_byte;
  ragtile_dtype data_dtype;
  ragtile_dtype scale_dtype;
  bool has_global_scale;
  bool has_search;
};

// The entries as plain data.
inline constexpr auto kFormatTable = std::apply(
    []<class... Format>(Entry<Format>... entry) {
      return std::array{FormatInfo{entry.id, entry.name, Format::kBlockRows, Format::kBlockColumns,
                                   Format::Element::kPerByte, Format::Element::kDtype,
                                   Format::Scale::kDtype, Format::kHasGlobalScale,
                                   Searchable<Format>}...};
    },
    kEntries);

inline const FormatInfo& info_of(ragtile_format format) {
  for (const FormatInfo& info : kFormatTable) {
    if (info.id == format) return info;
  }
  fail(RAGTILE_INVALID_VALUE, "format is ", static_cast<int>(format),
       "; it must be a RAGTILE_FORMAT value that is quantized");
}

inline const char* name_of(ragtile_format format) {
  return format == kPlainRows.id ? kPlainRows.name : info_of(format).name;
}

}  // namespace ragtile::formats

namespace ragtile {

// Calls `visit` with a value of the format's type.
template <class Visitor>
void visit_format(ragtile_format format, Visitor visit) {
  const ragtile_format id = formats::info_of(format).id;
  std::apply(
      [&]<class... Format>(formats::Entry<Format>... entry) {
        ((entry.id == id ? visit(Format{}) : void()), ...);
      },
      formats::kEntries);
}

// `dtype` has passed Argument::require_float.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the visitor is host code or device code, as the caller is
#endif
template <class Visitor>
RAGTILE_HOST_DEVICE auto visit_float(ragtile_dtype dtype, Visitor visit) {
  if (dtype == RAGTILE_DTYPE_BFLOAT16) return visit(formats::BFloat16{});
  if (dtype == RAGTILE_DTYPE_FLOAT16) return visit(formats::Float16{});
  return visit(formats::Float32{});
}

template <class Visitor>
void visit_format_and_float(ragtile_format format, ragtile_dtype dtype, Visitor visit) {
  visit_format(format, [&](auto format_tag) {
    visit_float(dtype, [&](auto float_tag) { visit(format_tag, float_tag); });
  });
}

}  // namespace ragtile
