// Where the records of a weight row lie, and how a producer stages them. Loaders count in bytes,
// and know nothing else of them. Zero points are records too, which a second loader brings.
#pragma once

#include "cuda/gemm/decoders/decoder.cuh"

namespace ragtile::gpu {

enum class Part : uint8_t { kScales, kZeroPoints };

template <class Format, Part kPart = Part::kScales>
struct Records {
  // These scales may have any float type. Those in FP32 are rounded to BF16 as they are loaded.
  static constexpr bool kMayBeWide = formats::HasZeroPoints<Format> && kPart == Part::kScales;
  static constexpr int kSize = kPart == Part::kZeroPoints ? 1
                               : kMayBeWide               ? sizeof(formats::BFloat16)
                                                          : sizeof(typename Format::Scale);
  static constexpr int kWord = formats::Swizzle::kTileColumns;  // bytes that no layout parts
  // The elements whose records a lane of a streaming or portable kernel loads at once.
  static constexpr int kPieceK = Format::kBlockColumns > 32 ? 128 : 64;
  // What stands for a word of records that are absent.
  static constexpr uint32_t kDefaultWord =
      kPart == Part::kZeroPoints ? formats::Int4::kSymmetricZero * 0x0101'0101U : 0;

  static constexpr RAGTILE_HOST_DEVICE int bytes_for(int k) {
    return k / Format::kBlockColumns * kSize;
  }

  static RAGTILE_HOST_DEVICE const View& view(const QuantizedView& weights) {
    return kPart == Part::kScales ? weights.scales : weights.zero_points;
  }
  static RAGTILE_HOST_DEVICE bool are_absent(const QuantizedView& weights) {
    return kPart == Part::kZeroPoints && !weights.zero_points.present();
  }
  static RAGTILE_HOST_DEVICE bool are_swizzled(const QuantizedView& weights) {
    return !formats::HasZeroPoints<Format> && weights.swizzled;
  }

  // A loader takes what lies past these as zeros, since the padding of swizzled scales may hold
  // anything.
  static RAGTILE_HOST_DEVICE uint32_t row_bytes(const QuantizedView& weights) {
    return (static_cast<uint32_t>(weights.columns) + Format::kBlockColumns - 1) /
           Format::kBlockColumns * kSize;
  }

  static RAGTILE_HOST_DEVICE const uint8_t* at(const QuantizedView& weights, uint32_t matrix,
                                               uint32_t row, uint32_t byte) {
    if constexpr (kPart == Part::kZeroPoints)
      return weights.zero_points.at<uint8_t>(matrix, row, byte);
    return weights.record_at<Format>(matrix, row, byte / kSize);
  }

  // From a record to the next in a tile or a row, in records. It is 1 if they can be loaded as is.
  static RAGTILE_HOST_DEVICE int64_t step(const QuantizedView& weights) {
    return are_swizzled(weights) ? 1 : view(weights).column_stride * (are_wide(weights) ? 2 : 1);
  }

  // The longest load that is aligned in every row, holds only records, and never passes a row's
  // end. It is 0 if even one record needs `load`.
  static RAGTILE_HOST_DEVICE int longest_load(const QuantizedView& weights) {
    if (are_wide(weights)) return 0;
    const View& all = view(weights);
    const int64_t adjacent = all.column_stride != 1  ? kSize
                             : are_swizzled(weights) ? kWord
                                                     : sizeof(uint4);
    const auto edges = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(all.data) |
                                             (all.matrix_stride | all.row_stride) * kSize |
                                             row_bytes(weights) | adjacent);
    return static_cast<int>(edges & -edges);
  }

  static __device__ __forceinline__ uint32_t load(const QuantizedView& weights,
                                                  const uint8_t* record) {
    if (are_wide(weights))
      return formats::BFloat16::from(*reinterpret_cast<const float*>(record)).code;
    return *reinterpret_cast<const std::conditional_t<kSize == 1, uint8_t, uint16_t>*>(record);
  }

  // For any alignment: up to a word of records, one by one. `record(byte)` gives an address, and
  // `inside` counts the bytes that the row has left.
  template <int kBytes>
  static __device__ __forceinline__ uint32_t gather(const QuantizedView& weights, auto record,
                                                    int inside) {
    uint32_t word = 0;
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kSize) {
      if (byte < inside) word |= load(weights, record(byte)) << 8 * byte;
    }
    return word;
  }

 private:
  static RAGTILE_HOST_DEVICE bool are_wide(const QuantizedView& weights) {
    return kMayBeWide && weights.scales.dtype == RAGTILE_DTYPE_FLOAT32;
  }
};

// Stages a thread's records. A decoder may doubt that a row's records tell enough, which is rare.
template <WeightDecoder Decoder, Part kPart>
class Stager {
  static constexpr bool kMayDoubt = requires { &Decoder::doubts; };
  static constexpr int kBytes =
      Records<typename Decoder::Format, kPart>::bytes_for(Decoder::kStagedK);
  static constexpr int kInWord = sizeof(uint32_t) / kBytes;

 public:
  __device__ explicit Stager(const QuantizedView& weights) : weights_(weights) {}

  // Where this part goes in a row's StagedScales.
  template <int kK>
  static __device__ StagedRecords<Decoder, kK>& part_of(StagedScales<Decoder, kK>& row) {
    if constexpr (kPart == Part::kZeroPoints) {
      return row.zero_points;
    } else {
      return row;
    }
  }

  // `index` counts staged scales in the words of a row's records.
  __device__ __forceinline__ typename Decoder::Staged operator()(const uint32_t* records,
                                                                 int index) {
    const uint32_t word = records[index / kInWord];
    const int byte = index % kInWord * kBytes;
    if constexpr (kPart == Part::kZeroPoints) {
      return Decoder::stage_zero_points(word, byte);
    } else {
      const auto staged = Decoder::stage(weights_, word, byte);
      if constexpr (kMayDoubt) doubts_ |= Decoder::doubts(staged, word);
      return staged;
    }
  }

  // After a doubt, calls `visit(i, revise)` for each of the thread's `count` scales. That must call
  // `revise(staged, matrix, stored_row, k_block)`. The loop is rolled, to take few registers.
  __device__ __forceinline__ void revise(int count, auto visit) const {
    if constexpr (kMayDoubt) {
#pragma unroll 1
      for (int i = doubts_ != 0 ? 0 : count; i < count; ++i) {
        visit(i, [&](typename Decoder::Staged& staged, uint32_t matrix, uint32_t row, int k_block) {
          Decoder::revise(staged, weights_, matrix, row, k_block);
        });
      }
    }
  }

 private:
  const QuantizedView& weights_;
  uint32_t doubts_ = 0;
};

}  // namespace ragtile::gpu
