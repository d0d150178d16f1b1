// The intrinsics of x86, and a way to compile part of a file for them.
#pragma once

// GCC 12 warns of the values that its own header leaves undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define RAGTILE_PRAGMA(text) _Pragma(#text)

// A file includes what it shares with other files before its target begins. The linker keeps any
// one copy of an inline function, so that must run on every processor.
#ifdef __clang__
#define RAGTILE_BEGIN_TARGET(features) \
  RAGTILE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define RAGTILE_END_TARGET RAGTILE_PRAGMA(clang attribute pop)
#else
#define RAGTILE_BEGIN_TARGET(features) \
  RAGTILE_PRAGMA(GCC push_options) RAGTILE_PRAGMA(GCC target(features))
#define RAGTILE_END_TARGET RAGTILE_PRAGMA(GCC pop_options)
#endif
