#ifdef __x86_64__

#include <cfenv>

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/values.hpp"
#include "cpu/gemm/x86.hpp"

RAGTILE_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")

#include "cpu/gemm/decoder.hpp"
#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr bool kFuses = true;

  using Floats = __m512;
  using Bytes [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint8_t;
  using Words [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint32_t;

  static Floats repeat(const float* four) { return _mm512_broadcast_f32x4(_mm_load_ps(four)); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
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
    const auto row = [&](int index) { return _mm256_loadu_epi8(first + index * stride); };
    take_turns(_mm512_inserti64x4(_mm512_castsi256_si512(row(0)), row(1), 1),
               _mm512_inserti64x4(_mm512_castsi256_si512(row(2)), row(3), 1), parts);
  }
  static void take_turns(__m512i first_rows, __m512i last_rows, Bytes* parts) {
    parts[0] = Bytes(_mm512_shuffle_i64x2(first_rows, last_rows, 0x88));
    parts[1] = Bytes(_mm512_shuffle_i64x2(first_rows, last_rows, 0xDD));
  }

  template <class Strip>
  class NibbleDecoder;

  template <class Strip>
  using Decoder =
      std::conditional_t<Strip::kHasNibbles, NibbleDecoder<Strip>, cpu::Decoder<Avx512, Strip>>;
};

// Here one register holds all sixteen elements, and one a row's whole k block.
template <class Strip>
class Avx512::NibbleDecoder {
  using Format = typename Strip::Format;

 public:
  explicit NibbleDecoder(const Strip& strip)
      : elements_(_mm512_load_ps(NibbleTables<Format>::get().elements)) {
    const uint8_t* codes = strip.codes;
#pragma GCC unroll 4
    for (int vector = 0; vector < kChains; ++vector, codes = opaque(codes + strip.stride))
      load_codes(codes, kChains * strip.stride, strip.pieces, vector);
    decode_keys(strip);
  }

  void decode(size_t piece, auto use) const {
#pragma GCC unroll 8
    for (int step = 0; step < kPieceSteps; ++step) {
      const size_t block =
          piece * kPiece / Format::kBlockColumns + step * kChains / Format::kBlockColumns;
#pragma GCC unroll 4
      for (int vector = 0; vector < kChains; ++vector) {
        Floats weights =
            _mm512_permutexvar_ps(__m512i(codes_[piece][vector] >> 4 * step), elements_);
        if constexpr (formats::HasZeroPoints<Format>) weights -= spread(zeros_[block], vector);
        use(step, vector, weights * spread(factors_[block], vector));
      }
    }
  }

 private:
  // Each lane gets the codes of its chain.
  void load_codes(const uint8_t* codes, int64_t stride, int pieces, int vector) {
    Bytes parts[kPieces];
    load(codes, stride, parts, (1 << 4 * pieces) - 1);
#pragma GCC unroll 4
    for (int piece = 0; piece < kPieces; ++piece)
      codes_[piece][vector] =
          Words(look_up(parts[piece], repeat(0x0D09'0501'0C08'0400, 0x0F0B'0703'0E0A'0602)));
  }

  void decode_keys(const Strip& strip) {
#pragma GCC unroll 8
    for (int block = 0; block < Strip::kBlocks; ++block) {
      if constexpr (formats::HasZeroPoints<Format>) {
        factors_[block] = _mm512_load_ps(strip.factors[block]);
        zeros_[block] = _mm512_cvtepi32_ps(__m512i(keys_of<Avx512>(strip, block)));
      } else if constexpr (std::same_as<typename Format::Scale, formats::E8M0>) {
        factors_[block] = decode_e8m0<Avx512>(keys_of<Avx512>(strip, block));
      } else {
        // In this order, the first two keys of four rows come before their last two.
        const Bytes keys = look_up(*reinterpret_cast<const Bytes*>(strip.keys[block / 4]),
                                   repeat(0x0D0C'0908'0504'0100, 0x0F0E'0B0A'0706'0302));
        Bytes pairs[2];
        decode_e4m3<Avx512>(keys, pairs);
        factors_[block] = widen<Avx512>(pairs[block % 4 / 2], block % 2);
      }
    }
  }

  Floats elements_;
  Words codes_[kPieces][kChains];
  Floats factors_[Strip::kBlocks];  // of each row
  Floats zeros_[Strip::kBlocks];
};

}  // namespace

void multiply_with_avx512(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
  Multiplier<Avx512>(problem, block, scratch).run();
}

}  // namespace ragtile::cpu

RAGTILE_END_TARGET

#endif
