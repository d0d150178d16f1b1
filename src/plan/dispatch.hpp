// From run-time tags to types: each calls `visit` with a value of the type that the tag names.
#pragma once

#include "formats/formats.hpp"
#include "plan/error.hpp"

namespace ragtile::plan {

template <class Visitor>
auto visit_format(ragtile_format format, Visitor visit) {
  switch (format) {
    case RAGTILE_FORMAT_FP8_1X128: return visit(formats::Fp8Rows{});
    case RAGTILE_FORMAT_FP8_128X128: return visit(formats::Fp8Squares{});
    case RAGTILE_FORMAT_MXFP8: return visit(formats::Mxfp8{});
    case RAGTILE_FORMAT_MXFP4: return visit(formats::Mxfp4{});
    case RAGTILE_FORMAT_NVFP4: return visit(formats::Nvfp4{});
    case RAGTILE_FORMAT_BFLOAT16: break;
  }
  fail(RAGTILE_INVALID_VALUE, "format is ", static_cast<int>(format),
       "; it must be a RAGTILE_FORMAT value that is quantized");
}

inline bool is_microscaled(ragtile_format format) {
  return format == RAGTILE_FORMAT_MXFP8 || format == RAGTILE_FORMAT_MXFP4 ||
         format == RAGTILE_FORMAT_NVFP4;
}

// `format` has been checked to be one of those.
template <class Visitor>
void visit_microscaled(ragtile_format format, Visitor visit) {
  if (format == RAGTILE_FORMAT_MXFP8) return visit(formats::Mxfp8{});
  if (format == RAGTILE_FORMAT_MXFP4) return visit(formats::Mxfp4{});
  visit(formats::Nvfp4{});
}

// `dtype` has been checked to be one of the three.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the visitor is host code or device code, as the caller is
#endif
template <class Visitor>
RAGTILE_SHARED auto visit_float(ragtile_dtype dtype, Visitor visit) {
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

}  // namespace ragtile::plan
