// One task of a GEMM, and the order in which every instruction set adds its products.
//
// A k block of one output has kChains sums. From each eight elements in turn, chain j takes
// 2 j + 1 and then 2 j, as x86's dot product of BF16 pairs does. The chains are added in pairs, and
// the k blocks in K order. A vector holds the chains of as many weight rows as fit, so its width
// changes no bit, and no weight is transposed.
#pragma once

#include "ops/gemm.hpp"

namespace ragtile::cpu {

constexpr int kChains = 4;

// A step gives each chain its next element. This says which one.
constexpr int element_at(int step, int chain) { return step / 2 * 8 + chain * 2 + 1 - step % 2; }

// Weights are decoded a piece of this many elements at a time.
constexpr int kPiece = 32;
constexpr int kPieces = kBlockK / kPiece;
constexpr int kPieceSteps = kPiece / kChains;

constexpr int kBlockRows = 240;
constexpr int kBlockColumns = 256;
constexpr int kRowSlots = 256;  // each holds one k block of one row
constexpr int kMostLanes = 16;
constexpr int kCacheLine = 64;

struct Block {
  int32_t group;
  int32_t row;
  int32_t rows;
  int32_t column = 0;
  int32_t columns = 0;
};

// One thread's working memory.
struct alignas(kCacheLine) Scratch {
  float rows[kRowSlots][kBlockK];  // the block's rows, for each k block that fits
  float row_scales[kRowSlots];
  alignas(kCacheLine) float weights[kBlockK * kMostLanes];
  float accumulator[kBlockRows][kBlockColumns + 16];  // padded, or its rows would share cache sets
};

// Keeps the compiler from working out every row's address beforehand, which takes more registers
// than there are.
template <class Value>
const Value* opaque(const Value* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Each leaves the block's sums in `scratch.accumulator`.
void multiply_with_baseline(const MGroupedGemm& problem, const Block& block, Scratch& scratch);
void multiply_with_avx2(const MGroupedGemm& problem, const Block& block, Scratch& scratch);
void multiply_with_avx512(const MGroupedGemm& problem, const Block& block, Scratch& scratch);
void multiply_with_avx512_bf16(const MGroupedGemm& problem, const Block& block, Scratch& scratch);

}  // namespace ragtile::cpu
