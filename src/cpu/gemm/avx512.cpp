#ifdef __x86_64__

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/values.hpp"
#include "cpu/gemm/x86.hpp"

RAGTILE_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")

#include "cpu/gemm/avx512.hpp"
#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

struct Avx512Floats : Avx512 {
  template <class Strip>
  class NibbleDecoder;

  template <class Strip>
  using Decoder =
      std::conditional_t<Strip::kHasNibbles, NibbleDecoder<Strip>, cpu::Decoder<Avx512, Strip>>;
};

// Here one register holds all sixteen elements, and one a row's whole k block.
template <class Strip>
class Avx512Floats::NibbleDecoder {
  using Format = typename Strip::Format;

 public:
  explicit NibbleDecoder(const Strip& strip)
      : elements_(_mm512_load_ps(NibbleTables<Format>::get().elements)) {
    // Each lane gets the codes of its chain.
    load_nibbles(strip, repeat(0x0D09'0501'0C08'0400, 0x0F0B'0703'0E0A'0602), codes_);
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
            _mm512_permutexvar_ps(__m512i(codes_[piece][vector] >> 4 * (step ^ 1)), elements_);
        if constexpr (formats::HasZeroPoints<Format>) weights -= spread(zeros_[block], vector);
        use(step, vector, weights * spread(factors_[block], vector));
      }
    }
  }

 private:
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
  Multiplier<Avx512Floats>(problem, block, scratch).run();
}

}  // namespace ragtile::cpu

RAGTILE_END_TARGET

#endif
