// Turns MXFP4 codes into E4M3, as formats/folded_mxfp4.hpp defines it. A permute takes four codes
// as its selectors, and looks them up in a table that has their block's exponent folded in.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/threads.cuh"
#include "formats/folded_mxfp4.hpp"

namespace ragtile::gpu {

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

// One weight row's scales for one k block.
struct alignas(8) FoldedScales {
  float scale;
  uint32_t table_offsets;  // a byte for each block

  static __device__ __forceinline__ FoldedScales of(uint32_t exponents) {
    const uint32_t first = ptx::prmt(exponents, 0, 0x4140);
    const uint32_t second = ptx::prmt(exponents, 0, 0x4342);
    const uint32_t greater = __vmaxu2(first, second);
    const uint32_t greatest = __vmaxu2(greater, ptx::prmt(greater, 0, 0x1032));
    const auto below = [&](uint32_t pair) {
      return __vminu2(greatest - pair, formats::FoldedMxfp4::kVanishes * 0x0001'0001);
    };
    return {formats::FoldedMxfp4::scale({static_cast<uint8_t>(greatest)}),
            ptx::prmt(below(first), below(second), 0x6420) * uint32_t{sizeof(uint2)}};
  }
};

class FoldedDecoder {
 public:
  __device__ FoldedDecoder(const FoldTables& tables, bool high_first)
      : tables_(tables), high_first_(high_first) {}

  // `codes_at(half, block, byte)` is the address of a byte of a block, in the first or second of a
  // thread's rows.
  __device__ __forceinline__ void decode(auto codes_at, const FoldedScales (&scales)[2],
                                         ptx::KBlockFragments& fragments) const {
    // Lane c of four needs the elements from 4c and from 4c + 16.
    const uint32_t byte = ptx::lane() % ptx::kRowLanes * sizeof(uint16_t);
#pragma unroll
    for (int block = 0; block < formats::FoldedMxfp4::kBlocks; ++block) {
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
                                                              const FoldedScales& scales,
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
