// Decodes MXFP4 and NVFP4 to E4M3; see to_e4m3.cuh. A permute takes four codes as its selectors,
// and looks them up in a table that has their block's scale folded in.
#pragma once

#include "cuda/gemm/decoders/nibbles.cuh"
#include "formats/folded_mxfp4.hpp"
#include "formats/nvfp4.hpp"

namespace ragtile::gpu {

// Lives in shared memory. Table i has the eight negative values of a block whose codes are
// multiplied by `Folding::factor(i)`.
template <class Folding, int kCount>
struct FoldTables {
  uint2 tables[kCount];

  // For a whole warp.
  __device__ __forceinline__ void init() {
#pragma unroll 1
    for (int i = ptx::lane(); i < kCount; i += kWarpThreads) {
      const float factor = Folding::factor(i);
      float values[8];
#pragma unroll
      for (int code = 0; code < 8; ++code) values[code] = -formats::E2M1::decode(code) * factor;
      tables[i] = is_nan(factor) ? uint2{~0U, ~0U}
                                 : uint2{ptx::encode_word(formats::E4M3{}, values),
                                         ptx::encode_word(formats::E4M3{}, values + 4)};
    }
  }
};

// Each block's key is a byte of a word, and its table lies kKeyStride bytes further for each.
template <int kKeyStride>
class Fp4Lookup {
 public:
  __device__ explicit Fp4Lookup(const void* tables) : tables_(static_cast<const char*>(tables)) {}

  __device__ __forceinline__ uint32_t operator()(uint32_t codes, uint32_t keys, int block) const {
    // The permutes fill the integer pipe, and a dot product uses another.
    const uint32_t offset = __dp4a(keys, uint32_t{kKeyStride} << 8 * block, 0U);
    const uint2 table = *reinterpret_cast<const uint2*>(tables_ + offset);
    // A selector whose top bit is set gives zero here.
    const uint32_t is_positive = ptx::prmt(ones_, ones_, codes);
    return ptx::prmt(table.x, table.y, codes & 0x7777) - is_positive * 0x80;
  }

 private:
  const char* tables_;
  uint32_t ones_ = ptx::opaque(0x0101'0101);
};

// Folds MXFP4 as formats/folded_mxfp4.hpp defines it.
template <Fp8RowFormat Rows>
class Decoder<Rows, formats::Mxfp4> {
  using Folded = formats::FoldedMxfp4;

 public:
  using Format = formats::Mxfp4;
  using Tables = FoldTables<Decoder, Folded::kVanishes + 1>;

  struct alignas(8) Staged {
    float scale;
    uint32_t table_offsets;  // a byte for each block
  };

  static constexpr int kStagedK = Folded::kBlocks * Format::kBlockColumns;
  static constexpr float kShrunkBy = 1;

  __device__ Decoder(const Tables& tables, bool high_first)
      : look_up_(&tables), high_first_(high_first) {}

  static __device__ float factor(int binades_below) { return Folded::code_factor(binades_below); }

  static __device__ __forceinline__ Staged stage(const QuantizedView&, uint32_t exponents,
                                                 int = 0) {
    const uint32_t first = ptx::prmt(exponents, 0, 0x4140);
    const uint32_t second = ptx::prmt(exponents, 0, 0x4342);
    const uint32_t greater = __vmaxu2(first, second);
    const auto top = Folded::top<Rows>({static_cast<uint8_t>(max(greater & 0xFF, greater >> 16))});
    const auto below = [&](uint32_t pair) {
      return __vminu2(top.code * 0x0001'0001 - pair, Folded::kVanishes * 0x0001'0001);
    };
    return {Folded::scale(top),
            ptx::prmt(below(first), below(second), 0x6420) * uint32_t{sizeof(uint2)}};
  }

  // Not zero if a block is too far below the top to stay exact. The least scale does not count,
  // since padding and our own blocks of zeros have it.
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

  static __device__ float scale(const auto& scales) { return scales.each[0].scale; }

  __device__ __forceinline__ void decode(auto, auto codes_at, const auto* scales,
                                         ptx::KBlockFragments& fragments) const {
    const auto decode_four = [&](uint32_t codes, int half, int k) {
      return look_up_(codes, scales[half].each[0].table_offsets, k / Format::kBlockColumns);
    };
    decode_nibbles(codes_at, high_first_, decode_four, fragments);
  }

 private:
  Fp4Lookup<1> look_up_;
  bool high_first_;
};

// A block's scale is its key, as it is stored.
template <>
class Decoder<formats::Fp8PerToken, formats::Nvfp4> {
 public:
  using Format = formats::Nvfp4;
  using Tables = FoldTables<Decoder, 256>;
  using Staged = uint32_t;

  static constexpr int kStagedK = sizeof(Staged) * Format::kBlockColumns;
  static constexpr float kShrunkBy = formats::Fp8PerToken::kNvfp4ShrunkBy;

  __device__ Decoder(const Tables& tables, bool high_first)
      : look_up_(&tables), high_first_(high_first) {}

  static __device__ float factor(int key) {
    return formats::Fp8PerToken::nvfp4_factor({static_cast<uint8_t>(key)});
  }

  static __device__ Staged stage(const QuantizedView&, uint32_t records, int) { return records; }

  static __device__ float scale(const auto&) { return 1; }

  __device__ __forceinline__ void decode(auto, auto codes_at, const auto* scales,
                                         ptx::KBlockFragments& fragments) const {
    const auto decode_four = [&](uint32_t codes, int half, int k) {
      return look_up_(codes, scales[half].each[k / kStagedK], k % kStagedK / Format::kBlockColumns);
    };
    decode_nibbles(codes_at, high_first_, decode_four, fragments);
  }

 private:
  Fp4Lookup<sizeof(uint2)> look_up_;
  bool high_first_;
};

}  // namespace ragtile::gpu
