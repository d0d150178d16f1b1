#ifdef __x86_64__

#include "cpu/gemm/prefetcher.hpp"
#include "cpu/gemm/values.hpp"
#include "cpu/gemm/x86.hpp"

RAGTILE_BEGIN_TARGET("avx2,fma")

#include "cpu/gemm/decoder.hpp"
#include "cpu/gemm/multiplier.hpp"

namespace ragtile::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr int kInLane = 1;

  using Floats = __m256;
  using Bytes [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint8_t;
  using Words [[gnu::vector_size(sizeof(Floats)), gnu::may_alias]] = uint32_t;

  static Floats repeat(const float* four) {
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(four));
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats add_products(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
  static Floats add_pairs(Floats a, Floats b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  }

  static Floats spread(Floats values, int lane) {
    return _mm256_permutevar_ps(values, _mm256_set1_epi32(lane));
  }

  static Bytes repeat(uint64_t first, uint64_t second) {
    return Bytes(_mm256_set_epi64x(second, first, second, first));
  }
  static Bytes shift_left(Bytes bytes, int bits) { return Bytes(Words(bytes) << bits); }
  static Bytes shift_right(Bytes bytes, int bits) { return Bytes(Words(bytes) >> bits); }
  static Bytes add_saturating(Bytes bytes, char term) {
    return Bytes(_mm256_adds_epu8(__m256i(bytes), _mm256_set1_epi8(term)));
  }
  static Bytes look_up(Bytes table, Bytes indices) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }
  static void interleave(Bytes even, Bytes odd, Bytes* both) {
    both[0] = Bytes(_mm256_unpacklo_epi8(__m256i(even), __m256i(odd)));
    both[1] = Bytes(_mm256_unpackhi_epi8(__m256i(even), __m256i(odd)));
  }
  static Bytes load(const uint8_t* first, const uint8_t* second) {
    return Bytes(_mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(second),
                                     reinterpret_cast<const __m128i*>(first)));
  }
  // Part p has the p-th 16 bytes of each row.
  template <int kParts>
  static void load(const uint8_t* first, int64_t stride, Bytes (&parts)[kParts]) {
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part)
      parts[part] = load(first + 16 * part, first + stride + 16 * part);
  }

  template <class Strip>
  using Decoder = cpu::Decoder<Avx2, Strip>;
};

}  // namespace

void multiply_with_avx2(const MGroupedGemm& problem, const Block& block, Scratch& scratch) {
  Multiplier<Avx2>(problem, block, scratch).run();
}

}  // namespace ragtile::cpu

RAGTILE_END_TARGET

#endif
