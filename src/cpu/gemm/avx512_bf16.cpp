// One instruction adds the products of a pair of BF16 values, with the bits of two fused
// multiply-adds. It flushes subnormals, so this kernel declines operands that could make one.
#ifdef __x86_64__

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/values.hpp"
#include "cpu/gemm/x86.hpp"

RAGTILE_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")

#include "cpu/gemm/avx512.hpp"
#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

// From these on, every product and sum is a multiple of 2^-126. Only MXFP4 and BF16 have smaller
// weights.
constexpr float kLeastValue = 0x1p-49F;
constexpr float kLeastWeight = 0x1p-63F;

struct Avx512Pairs : Avx512 {
  static constexpr int kInLane = 2;

  static Floats add_products(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }

  // Writes one k block of a row as BF16. Returns whether it takes those values.
  static bool pack(const float* values, float* pairs) {
    __mmask16 is_tiny = 0;
    for (int k = 0; k < kBlockK; k += kLanes) {
      const auto bits = Words(_mm512_load_ps(values + k));
      // Zero wraps around.
      is_tiny |= _mm512_cmplt_epu32_mask(__m512i((bits & ~kFloatSign) - 1),
                                         _mm512_set1_epi32(bits_of(kLeastValue) - 1));
      _mm256_store_si256(reinterpret_cast<__m256i*>(pairs + k / 2),
                         _mm512_cvtepi32_epi16(__m512i(bits >> 16)));
    }
    return is_tiny == 0;
  }

  template <class Strip>
  static bool takes(const Strip& strip) {
    if constexpr (std::same_as<typename Strip::Format, formats::Mxfp4> && !Strip::kIsFolded) {
      const uint64_t in_each_row = 0x1111'1111'1111'1111U >> 4 * (kLanes - strip.rows());
      const __m512i least = _mm512_set1_epi8(formats::E8M0::from(2 * kLeastWeight).code);
      return _mm512_mask_cmplt_epu8_mask(in_each_row * ((1 << strip.pieces) - 1),
                                         _mm512_load_si512(strip.keys), least) == 0;
    }
    if constexpr (formats::IsPlain<typename Strip::Format>)
      return !has_tiny_weights<true>(strip) || !has_tiny_weights<false>(strip);
    return !strip.loses_bits();
  }

  // It takes half the time if zeros count.
  template <bool kCountsZeros>
  static bool has_tiny_weights(const auto& strip) {
    static_assert(kLeastWeight == 0x1p-63F);
    const __m512i top_of_exponent = _mm512_set1_epi16(0x6000);
    __mmask32 are_fine[] = {~0U, ~0U, ~0U, ~0U};
    for (int64_t piece = 0; piece < strip.pieces; ++piece) {
      const uint8_t* codes = strip.codes + piece * sizeof(Bytes);
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row, codes = opaque(codes + strip.stride)) {
        __m512i weights = _mm512_loadu_si512(codes);
        if (!kCountsZeros)
          weights = _mm512_mask_mov_epi16(
              top_of_exponent, _mm512_test_epi16_mask(weights, _mm512_set1_epi16(0x7FFF)), weights);
        are_fine[row % 4] =
            _mm512_mask_test_epi16_mask(are_fine[row % 4], weights, top_of_exponent);
      }
    }
    return (are_fine[0] & are_fine[1] & are_fine[2] & are_fine[3]) != ~0U;
  }

  template <class Strip>
  class NibbleDecoder;

  template <class Strip>
  using Decoder = std::conditional_t<Strip::kHasNibbles, NibbleDecoder<Strip>,
                                     cpu::Decoder<Avx512Pairs, Strip>>;
};

// Two registers hold the tables of four rows' keys.
template <class Strip>
class Avx512Pairs::NibbleDecoder {
  using Format = typename Strip::Format;

 public:
  explicit NibbleDecoder(const Strip& strip)
      : strip_(strip), tables_(NibbleTables<Format>::get().whole) {
    // Each 16 bits get one chain's codes for two steps.
    load_nibbles(strip, repeat(0x0703'0602'0501'0400, 0x0F0B'0E0A'0D09'0C08), codes_);
  }

  void decode(size_t piece, auto use) const {
    constexpr int64_t kTable = 0x1010'1010'1010'1010;
    const auto first_in_table = Bytes(
        _mm512_setr_epi64(0, 0, kTable, kTable, 2 * kTable, 2 * kTable, 3 * kTable, 3 * kTable));
    const auto key_of = strip_.keys_in(piece);
    const auto table_of = [&](int row, int half) { return tables_[key_of(row, half)]; };
    __m512i pairs[kChains][4];
#pragma GCC unroll 4
    for (int vector = 0; vector < kChains; ++vector) {
      const auto codes = Bytes(codes_[piece][vector]);
      const auto even = __m512i((codes & 15) | first_in_table);
      const auto odd = __m512i((shift_right(codes, 4) & 15) | first_in_table);
      const __m512i halves[] = {_mm512_unpacklo_epi16(even, odd), _mm512_unpackhi_epi16(even, odd)};
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const __m512i first = join(table_of(vector, half), table_of(vector + kChains, half));
        const __m512i last =
            join(table_of(vector + 2 * kChains, half), table_of(vector + 3 * kChains, half));
        pairs[vector][2 * half] = _mm512_permutex2var_epi16(first, halves[half], last);
        pairs[vector][2 * half + 1] =
            _mm512_permutex2var_epi16(first, _mm512_srli_epi16(halves[half], 8), last);
      }
    }
#pragma GCC unroll 4
    for (int step = 0; step < 4; ++step) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kChains; ++vector)
        use(step, vector, Floats(pairs[vector][step]));
    }
  }

 private:
  const Strip& strip_;
  const uint16_t (*tables_)[16];
  Words codes_[kPieces][kChains];
};

}  // namespace

void multiply_with_avx512_bf16(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
  constexpr int kLeastRowsForPlain = 8;  // fewer do not repay the search for tiny weights
  const bool pays =
      problem.weights.format != RAGTILE_FORMAT_BFLOAT16 || block.rows >= kLeastRowsForPlain;
  if (!pays || !Multiplier<Avx512Pairs>(problem, block, scratch).run())
    multiply_with_avx512(problem, block, scratch);
}

}  // namespace ragtile::cpu

RAGTILE_END_TARGET

#endif
