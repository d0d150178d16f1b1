// Decodes weights for block FP8 rows. A weight row has one FP32 scale for each k block, which is
// applied to that block's partial product.
//
// `decode` fills the fragments of one product. It finds the codes by one of two functions:
// `matrices_at(mma)` is the address that this lane gives ldmatrix, and `codes_at(half, block,
// byte)` that of a byte of a block of 32 elements, in the first or second of a thread's rows.
#pragma once

#include "cuda/gemm/decoders/records.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "formats/folded_mxfp4.hpp"

namespace ragtile::gpu {

template <>
class Decoder<formats::Fp8_1x128, formats::Fp8_1x128> {
 public:
  using Format = formats::Fp8_1x128;
  using Tables = NoTables;

  struct Staged {
    float scale;
  };

  static constexpr int kStagedK = Format::kBlockColumns;
  static constexpr float kShrunkBy = 1;

  __device__ Decoder(const Tables&, bool) {}

  static __device__ __forceinline__ void decode(auto matrices_at, auto, const Staged (&)[2],
                                                ptx::KBlockFragments& fragments) {
#pragma unroll
    for (int mma = 0; mma < kStagedK / ptx::kMmaKBytes; ++mma)
      fragments[mma] = ptx::ldmatrix_x4(matrices_at(mma));
  }
};

// Lives in shared memory. Table i has the eight negative values of a block that is i binades below
// the greatest.
struct FoldTables {
  uint2 tables[formats::FoldedMxfp4::kVanishes + 1];

  // For a whole warp.
  __device__ __forceinline__ void init() {
    float values[8];
#pragma unroll
    for (int code = 0; code < 8; ++code)
      values[code] = -formats::E2M1::decode(code) * formats::FoldedMxfp4::code_factor(ptx::lane());
    if (ptx::lane() > formats::FoldedMxfp4::kVanishes) return;
    tables[ptx::lane()] = {ptx::encode_word(formats::E4M3{}, values),
                           ptx::encode_word(formats::E4M3{}, values + 4)};
  }
};

// Folds MXFP4 as formats/folded_mxfp4.hpp defines it. A permute takes four codes as its selectors,
// and looks them up in a table that has their block's exponent folded in.
template <>
class Decoder<formats::Fp8_1x128, formats::Mxfp4> {
  using Folded = formats::FoldedMxfp4;

 public:
  using Format = formats::Mxfp4;
  using Tables = FoldTables;

  struct alignas(8) Staged {
    float scale;
    uint32_t table_offsets;  // a byte for each block
  };

  static constexpr int kStagedK = Folded::kBlocks * Format::kBlockColumns;
  static constexpr float kShrunkBy = 1;

  __device__ Decoder(const Tables& tables, bool high_first)
      : tables_(tables), high_first_(high_first) {}

  static __device__ __forceinline__ Staged stage(const QuantizedView&, uint32_t exponents,
                                                 int = 0) {
    const uint32_t first = ptx::prmt(exponents, 0, 0x4140);
    const uint32_t second = ptx::prmt(exponents, 0, 0x4342);
    const uint32_t greater = __vmaxu2(first, second);
    const uint32_t greatest = __vmaxu2(greater, ptx::prmt(greater, 0, 0x1032));
    const auto below = [&](uint32_t pair) {
      return __vminu2(greatest - pair, Folded::kVanishes * 0x0001'0001);
    };
    return {Folded::scale({static_cast<uint8_t>(greatest)}),
            ptx::prmt(below(first), below(second), 0x6420) * uint32_t{sizeof(uint2)}};
  }

  // Not zero if a block is too far below the greatest to stay exact. The least scale does not
  // count, since padding and our own blocks of zeros have it.
  static __device__ __forceinline__ uint32_t doubts(const Staged& staged, uint32_t exponents) {
    static_assert((Folded::kMostExact + 2) * sizeof(uint2) == 0x80);
    return (staged.table_offsets + 0x0808'0808) & ((exponents + 0x7F7F'7F7F) | exponents) &
           0x8080'8080;
  }

  static __device__ __forceinline__ void revise(Staged& staged, const QuantizedView& weights,
                                                uint32_t matrix, uint32_t row, int k_block) {
    const uint32_t exponents = Records<Format>::gather<Folded::kBlocks>(
        weights,
        [&](int byte) {
          return Records<Format>::at(weights, matrix, row, k_block * Folded::kBlocks + byte);
        },
        static_cast<int>(Records<Format>::row_bytes(weights)) - k_block * Folded::kBlocks);
    if (doubts(staged, exponents) != 0)
      staged =
          stage(weights, Folded::without_zero_blocks(exponents, weights, matrix, row, k_block));
  }

  __device__ __forceinline__ void decode(auto, auto codes_at, const Staged (&scales)[2],
                                         ptx::KBlockFragments& fragments) const {
    // Lane c of four needs the elements from 4c and from 4c + 16.
    const uint32_t byte = ptx::lane() % ptx::kRowLanes * sizeof(uint16_t);
#pragma unroll
    for (int block = 0; block < Folded::kBlocks; ++block) {
      const uint2 upper = decode_block(codes_at(0, block, byte), scales[0], block);
      const uint2 lower = decode_block(codes_at(1, block, byte), scales[1], block);
      fragments[block] = {upper.x, lower.x, upper.y, lower.y};
    }
    if (!high_first_) return;
#pragma unroll
    for (uint4& words : fragments)
      words = {swap_pairs(words.x), swap_pairs(words.y), swap_pairs(words.z), swap_pairs(words.w)};
  }

 private:
  static __device__ uint32_t swap_pairs(uint32_t bytes) { return ptx::prmt(bytes, 0, 0x2301); }

  [[nodiscard]] __device__ __forceinline__ uint2 decode_block(const void* codes,
                                                              const Staged& scales,
                                                              int block) const {
    const uint32_t offset = ptx::prmt(scales.table_offsets, 0, 0x4440 + block);
    const uint2 table =
        *reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(&tables_) + offset);
    const auto four = [&](uint32_t selectors) {
      // A selector whose top bit is set gives zero here.
      const uint32_t is_positive = ptx::prmt(ones_, ones_, selectors);
      return ptx::prmt(table.x, table.y, selectors & 0x7777) - is_positive * 0x80;
    };
    const auto* const own = static_cast<const uint16_t*>(codes);
    return {four(own[0]), four(own[ptx::kRowLanes])};
  }

  const FoldTables& tables_;
  bool high_first_;
  uint32_t ones_ = ptx::opaque(0x0101'0101);
};

}  // namespace ragtile::gpu
