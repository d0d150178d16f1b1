// What every GEMM kernel asks of a pair of formats.
//
// A kernel's producers move the bytes of a weight row's scale records, and have the decoder stage
// them. That converts each scale once, where four consumer lanes would each do so. Its consumers
// then have the decoder turn codes and staged scales into the fragments of an MMA.
#pragma once

#include "cuda/ptx/threads.cuh"
#include "formats/plain.hpp"
#include "ops/gemm.hpp"

namespace ragtile::gpu {

// to_bf16.cuh and to_e4m3.cuh define it.
template <class Rows, class Format>
class Decoder;

template <class Rows>
concept Fp8RowFormat = !std::same_as<Rows, formats::BFloat16>;

template <class Type>
concept WeightDecoder = requires(typename Type::Tables& tables, bool high_first) {
  typename Type::Format;
  typename Type::Staged;  // a row's scales for kStagedK elements
  { Type::kStagedK } -> std::convertible_to<int>;
  { Type::kShrunkBy } -> std::convertible_to<float>;  // the sums are this many times too small
  tables.init();                                      // in shared memory, by a whole warp
  Type(tables, high_first);
};

// Its records are FP32, and are copied as they are. The others pass through a Stager.
template <class Type>
concept CopiesScales = std::same_as<typename Type::Format::Scale, formats::Float32>;

template <class Type>
concept HasNoScales = formats::IsPlain<typename Type::Format>;

template <class Type>
concept StagesZeroPoints = formats::HasZeroPoints<typename Type::Format>;

struct NoTables {
  __device__ void init() {}
};

template <WeightDecoder Decoder, int kK>
struct StagedRecords {
  static constexpr int kCount = kK / Decoder::kStagedK;

  alignas(min(kCount * sizeof(typename Decoder::Staged), sizeof(uint4)))
      typename Decoder::Staged each[kCount];
};

// A weight row's staged scales for kK elements.
template <WeightDecoder Decoder, int kK>
struct StagedScales : StagedRecords<Decoder, kK> {};

template <WeightDecoder Decoder, int kK>
  requires StagesZeroPoints<Decoder>
struct alignas(min(2 * sizeof(StagedRecords<Decoder, kK>), sizeof(uint4))) StagedScales<Decoder, kK>
    : StagedRecords<Decoder, kK> {
  StagedRecords<Decoder, kK> zero_points;
};

template <WeightDecoder Decoder, int kK>
  requires HasNoScales<Decoder>
struct StagedScales<Decoder, kK> {};

template <WeightDecoder Decoder>
using KBlockScales = StagedScales<Decoder, kBlockK>;

template <WeightDecoder Decoder, int kK>
__device__ __forceinline__ KBlockScales<Decoder> k_block_of(const StagedScales<Decoder, kK>& all,
                                                            int index) {
  KBlockScales<Decoder> own;
#pragma unroll
  for (int i = 0; i < own.kCount; ++i) {
    own.each[i] = all.each[index * own.kCount + i];
    if constexpr (StagesZeroPoints<Decoder>)
      own.zero_points.each[i] = all.zero_points.each[index * own.kCount + i];
  }
  return own;
}

}  // namespace ragtile::gpu
