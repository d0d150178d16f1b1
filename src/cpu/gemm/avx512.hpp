// The operations that both kernels for AVX-512 are made of.
#pragma once

#include "cpu/gemm/decoder.hpp"
#include "cpu/gemm/x86.hpp"

namespace ragtile::cpu {

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr int kInLane = 1;

  using Floats = __m512;
  using Bytes [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint8_t;
  using Words [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint32_t;

  static Floats repeat(const float* four) { return _mm512_broadcast_f32x4(_mm_load_ps(four)); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats add_products(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
  static Floats add_pairs(Floats a, Floats b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
  }

  static Floats spread(Floats values, int lane) {
    return _mm512_permutevar_ps(values, _mm512_set1_epi32(lane));
  }

  static Bytes repeat(uint64_t first, uint64_t second) {
    return Bytes(_mm512_set4_epi64(second, first, second, first));
  }
  static Bytes shift_left(Bytes bytes, int bits) { return Bytes(Words(bytes) << bits); }
  static Bytes shift_right(Bytes bytes, int bits) { return Bytes(Words(bytes) >> bits); }
  static Bytes add_saturating(Bytes bytes, char term) {
    return Bytes(_mm512_adds_epu8(__m512i(bytes), _mm512_set1_epi8(term)));
  }
  static Bytes look_up(Bytes table, Bytes indices) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }
  static void interleave(Bytes even, Bytes odd, Bytes* both) {
    both[0] = Bytes(_mm512_unpacklo_epi8(__m512i(even), __m512i(odd)));
    both[1] = Bytes(_mm512_unpackhi_epi8(__m512i(even), __m512i(odd)));
  }
  // Part p has the p-th 16 bytes of each row. `mask` has a bit for each word that may be read.
  static void load(const uint8_t* first, int64_t stride, Bytes (&parts)[4],
                   __mmask16 mask = 0xFFFF) {
    const auto row = [&](int index) {
      return _mm512_maskz_loadu_epi32(mask, first + index * stride);
    };
    take_turns(_mm512_shuffle_i64x2(row(0), row(1), 0x44),
               _mm512_shuffle_i64x2(row(2), row(3), 0x44), parts);
    take_turns(_mm512_shuffle_i64x2(row(0), row(1), 0xEE),
               _mm512_shuffle_i64x2(row(2), row(3), 0xEE), parts + 2);
  }
  static void load(const uint8_t* first, int64_t stride, Bytes (&parts)[2]) {
    take_turns(join(first, first + stride), join(first + 2 * stride, first + 3 * stride), parts);
  }
  static __m512i join(const void* first, const void* second) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_epi8(first)),
                              _mm256_loadu_epi8(second), 1);
  }
  static void take_turns(__m512i first_rows, __m512i last_rows, Bytes* parts) {
    parts[0] = Bytes(_mm512_shuffle_i64x2(first_rows, last_rows, 0x88));
    parts[1] = Bytes(_mm512_shuffle_i64x2(first_rows, last_rows, 0xDD));
  }

  // All the 4-bit codes of a strip's k block, with each row's 16 bytes of a piece in this `order`.
  static void load_nibbles(const auto& strip, Bytes order, Words (&codes)[kPieces][kChains]) {
    const uint8_t* first = strip.codes;
#pragma GCC unroll 4
    for (int vector = 0; vector < kChains; ++vector, first = opaque(first + strip.stride)) {
      Bytes parts[kPieces];
      load(first, kChains * strip.stride, parts, (1 << 4 * strip.pieces) - 1);
#pragma GCC unroll 4
      for (int piece = 0; piece < kPieces; ++piece)
        codes[piece][vector] = Words(look_up(parts[piece], order));
    }
  }
};

}  // namespace ragtile::cpu
