// Decodes weights in registers, by way of BF16. Each 16 bytes of a vector belong to one row.
#pragma once

#include "cpu/gemm/values.hpp"

namespace ragtile::cpu {

// Turns 16 codes of each row into two vectors of BF16.
template <class Simd, class Bytes = typename Simd::Bytes>
void decode_e4m3(Bytes codes, Bytes* pairs) {
  // A normal code's high nibble gives the high byte, and its low one the top of the low byte.
  const Bytes low = Simd::shift_left(codes, 4) & 0xF0;
  const Bytes high = Simd::look_up(Simd::repeat(0x4342'4140'3F3E'3D3C, 0xC3C2'C1C0'BFBE'BDBC),
                                   Simd::shift_right(codes, 4) & 15);
  // NaN and the eight subnormals become the indices 0 to 8 of the bits to flip. Others look up
  // zero.
  const Bytes special = Simd::add_saturating((codes + 1) & 0x7F, 0x70);
  Simd::interleave(low ^ Simd::look_up(Simd::repeat(0x2070'40F0'A010'0000, 0x10), special),
                   high ^ Simd::look_up(Simd::repeat(0x0000'0007'0707'3C3C, 0x00), special), pairs);
}

template <class Simd, class Floats = typename Simd::Floats>
Floats widen(typename Simd::Bytes pairs, bool odd) {
  const auto words = typename Simd::Words(pairs);
  return Floats(odd ? words & 0xFFFF'0000 : words << 16);
}

// The key of each row's block, for a format with one word of them.
template <class Simd, class Words = typename Simd::Words>
Words keys_of(const auto& strip, uint32_t block) {
  return *reinterpret_cast<const Words*>(strip.keys) >> 8 * block & 0xFF;
}

template <class Simd, class Words = typename Simd::Words>
typename Simd::Floats decode_e8m0(Words codes) {
  // The least is a subnormal and the greatest is NaN, and both have the mantissa's top bit.
  const auto is_special = Words(((codes + 1) & 0xFE) == 0);
  return typename Simd::Floats(codes << kFloatMantissaBits |
                               (is_special & formats::E8M0::kSmallestBits));
}

// Decodes one k block of a strip. Vector v has the rows v, v + kChains and so on.
template <class Simd, class Strip>
class Decoder {
  using Format = typename Strip::Format;
  using Floats = typename Simd::Floats;
  using Bytes = typename Simd::Bytes;

 public:
  explicit Decoder(const Strip& strip) : strip_(strip) {
    if constexpr (Strip::kHasNibbles) tables_ = NibbleTables<Format>::get().of_key;
  }

  // Calls `use(step, vector, weights)` for a piece. The vectors take turns, which hides the
  // latency of their chains.
  void decode(size_t piece, auto use) const {
    const int64_t stride = strip_.stride;
    const uint8_t* codes = strip_.codes + piece * formats::bytes_of<Format>(kPiece);
    const auto key_of = strip_.keys_in(piece);
    Floats factors{};
    if constexpr (HasFactors<Format>) factors = factors_of(piece);
    Bytes pairs[kChains][kPieceSteps / 2];
#pragma GCC unroll 4
    for (int vector = 0; vector < kChains; ++vector, codes = opaque(codes + stride)) {
      if constexpr (Strip::kHasNibbles) {
        look_up(Simd::load(codes, codes + stride * kChains), vector, key_of, pairs[vector]);
      } else {
        read(codes, stride * kChains, pairs[vector]);
      }
    }
#pragma GCC unroll 8
    for (int step = 0; step < kPieceSteps / Simd::kInLane; ++step) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kChains; ++vector) {
        const Floats weights = Simd::kInLane == 2
                                   ? Floats(pairs[vector][step])
                                   : widen<Simd>(pairs[vector][step / 2], step % 2 == 0);
        use(step, vector, HasFactors<Format> ? weights * Simd::spread(factors, vector) : weights);
      }
    }
  }

 private:
  static void read(const uint8_t* codes, int64_t stride, Bytes (&pairs)[4]) {
    if constexpr (formats::IsPlain<Format>) {
      Simd::load(codes, stride, pairs);
    } else {
      Bytes halves[2];
      Simd::load(codes, stride, halves);
      decode_e4m3<Simd>(halves[0], pairs);
      decode_e4m3<Simd>(halves[1], pairs + 2);
    }
  }

  // For vectors of two rows.
  void look_up(Bytes codes, int vector, auto key_of, Bytes* pairs) const {
    Bytes halves[2];
    Simd::interleave(codes & 15, Simd::shift_right(codes, 4) & 15, halves);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const ByteTables* const first = &tables_[key_of(vector, half)];
      const ByteTables* const second = &tables_[key_of(vector + kChains, half)];
      Simd::interleave(Simd::look_up(Simd::load(first->low, second->low), halves[half]),
                       Simd::look_up(Simd::load(first->high, second->high), halves[half]),
                       pairs + 2 * half);
    }
  }

  [[nodiscard]] Floats factors_of(size_t piece) const {
    if constexpr (formats::HasZeroPoints<Format>) {
      return *reinterpret_cast<const Floats*>(
          strip_.factors[piece * kPiece / Format::kBlockColumns]);
    } else {
      return decode_e8m0<Simd>(keys_of<Simd>(strip_, piece));
    }
  }

  const Strip& strip_;
  const ByteTables* tables_ = nullptr;
};

}  // namespace ragtile::cpu
