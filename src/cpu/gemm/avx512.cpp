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
  static Bytes load(auto address_of) {
    const auto part = [&](int row) {
      return _mm_loadu_si128(reinterpret_cast<const __m128i*>(address_of(row)));
    };
    __m512i bytes = _mm512_broadcast_i32x4(part(0));
#pragma GCC unroll 3
    for (int row = 1; row < 4; ++row)
      bytes = _mm512_mask_broadcast_i32x4(bytes, 15 << 4 * row, part(row));
    return Bytes(bytes);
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
      transpose(codes, kChains * strip.stride, strip.pieces, vector);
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
            _mm512_permutexvar_ps(__m512i(Words(codes_[piece][vector]) >> 4 * step), elements_);
        if constexpr (formats::HasZeroPoints<Format>) weights -= spread(zeros_[block], vector);
        use(step, vector, weights * spread(factors_[block], vector));
      }
    }
  }

 private:
  // Gives each piece of the four rows a vector, in which each lane has the codes of its chain.
  void transpose(const uint8_t* codes, int64_t stride, int pieces, int vector) {
    const auto row = [&](int index) {
      const __m512i bytes = _mm512_maskz_loadu_epi32((1 << 4 * pieces) - 1, codes + index * stride);
      return __m512i(look_up(Bytes(bytes), repeat(0x0D09'0501'0C08'0400, 0x0F0B'0703'0E0A'0602)));
    };
    const __m512i early[] = {_mm512_shuffle_i64x2(row(0), row(1), 0x44),
                             _mm512_shuffle_i64x2(row(2), row(3), 0x44)};
    const __m512i late[] = {_mm512_shuffle_i64x2(row(0), row(1), 0xEE),
                            _mm512_shuffle_i64x2(row(2), row(3), 0xEE)};
    codes_[0][vector] = _mm512_shuffle_i64x2(early[0], early[1], 0x88);
    codes_[1][vector] = _mm512_shuffle_i64x2(early[0], early[1], 0xDD);
    codes_[2][vector] = _mm512_shuffle_i64x2(late[0], late[1], 0x88);
    codes_[3][vector] = _mm512_shuffle_i64x2(late[0], late[1], 0xDD);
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
  __m512i codes_[kBlockK / kPiece][kChains];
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
