// What every GEMM kernel asks of a pair of formats.
//
// A kernel's producers move the bytes of a weight row's scale records, and have the decoder stage
// them. That converts each scale once, where four consumer lanes would each do so. Its consumers
// then have the decoder turn codes and staged scales into the fragments of an MMA.
#pragma once

#include "cuda/ptx/threads.cuh"
#include "formats/quantized_view.hpp"

namespace ragtile::gpu {

// to_bf16.cuh and to_e4m3.cuh define it.
template <class Rows, class Format>
class Decoder;

template <class Type>
concept WeightDecoder = requires(typename Type::Tables& tables, bool high_first) {
  requires formats::BlockFormat<typename Type::Format>;
  typename Type::Staged;  // a row's scales for kStagedK elements
  { Type::kStagedK } -> std::convertible_to<int>;
  { Type::kShrunkBy } -> std::convertible_to<float>;  // the sums are this many times too small
  tables.init();                                      // in shared memory, by a whole warp
  Type(tables, high_first);
};

// Its records are FP32, and are copied as they are. The others pass through a Stager.
template <class Type>
concept CopiesScales = std::same_as<typename Type::Format::Scale, formats::Float32>;

struct NoTables {
  __device__ void init() {}
};

// Where the scale records of a weight row lie. Loaders count in bytes, and know nothing else of
// them.
template <class Format>
struct Records {
  static constexpr int kSize = sizeof(typename Format::Scale);
  static constexpr int kWord = formats::Swizzle::kTileColumns;  // bytes that no layout parts

  static constexpr RAGTILE_HOST_DEVICE int bytes_for(int k) {
    return k / Format::kBlockColumns * kSize;
  }

  // A loader takes what lies past these as zeros, since the padding of swizzled scales may hold
  // anything.
  static RAGTILE_HOST_DEVICE uint32_t row_bytes(const QuantizedView& weights) {
    return (static_cast<uint32_t>(weights.columns) + Format::kBlockColumns - 1) /
           Format::kBlockColumns * kSize;
  }

  static RAGTILE_HOST_DEVICE const uint8_t* at(const QuantizedView& weights, uint32_t matrix,
                                               uint32_t row, uint32_t byte) {
    return reinterpret_cast<const uint8_t*>(weights.scale_at<Format>(matrix, row, byte / kSize));
  }

  // The longest load that is aligned in every row, holds only records, and never passes a row's
  // end.
  static RAGTILE_HOST_DEVICE int longest_load(const QuantizedView& weights) {
    const View& view = weights.scales;
    const int64_t adjacent = view.column_stride != 1 ? kSize
                             : weights.swizzled      ? kWord
                                                     : sizeof(uint4);
    const auto edges = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(view.data) |
                                             (view.matrix_stride | view.row_stride) * kSize |
                                             row_bytes(weights) | adjacent);
    return static_cast<int>(edges & -edges);
  }

  // For any alignment: up to a word of records, one by one. `record(byte)` gives an address, and
  // `inside` counts the bytes that the row has left.
  template <int kBytes>
  static __device__ __forceinline__ uint32_t gather(auto record, int inside) {
    using Bits =
        std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;
    uint32_t word = 0;
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kSize) {
      if (byte < inside) word |= *reinterpret_cast<const Bits*>(record(byte)) << 8 * byte;
    }
    return word;
  }
};

// A weight row's staged scales for kK elements.
template <WeightDecoder Decoder, int kK>
struct StagedScales {
  static constexpr int kCount = kK / Decoder::kStagedK;

  alignas(min(kCount * sizeof(typename Decoder::Staged), sizeof(uint4)))
      typename Decoder::Staged each[kCount];
};

// Stages a thread's scales. A decoder may doubt that a row's records tell enough, which is rare.
template <WeightDecoder Decoder>
class Stager {
  static constexpr bool kMayDoubt = requires { &Decoder::doubts; };
  static constexpr int kInWord =
      sizeof(uint32_t) / Records<typename Decoder::Format>::bytes_for(Decoder::kStagedK);

 public:
  // `index` counts staged scales in the words of a row's records.
  __device__ __forceinline__ typename Decoder::Staged operator()(const uint32_t* records,
                                                                 int index) {
    const auto staged = Decoder::stage(records[index / kInWord], index % kInWord);
    if constexpr (kMayDoubt) doubts_ |= Decoder::doubts(staged, records[index / kInWord]);
    return staged;
  }

  // After a doubt, calls `visit(i, revise)` for each of the thread's `count` scales. That must call
  // `revise(staged, matrix, stored_row, k_block)`. The loop is rolled, to take few registers.
  __device__ __forceinline__ void revise(const QuantizedView& weights, int count,
                                         auto visit) const {
    if constexpr (kMayDoubt) {
#pragma unroll 1
      for (int i = doubts_ != 0 ? 0 : count; i < count; ++i) {
        visit(i, [&](typename Decoder::Staged& staged, uint32_t matrix, uint32_t row, int k_block) {
          Decoder::revise(staged, weights, matrix, row, k_block);
        });
      }
    }
  }

 private:
  uint32_t doubts_ = 0;
};

}  // namespace ragtile::gpu
