// A run is a few neighbouring elements of a row, packed in one thread's registers.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/threads.cuh"
#include "plan/views.hpp"

namespace ragtile::gpu {

struct Place {
  uint32_t matrix;
  uint32_t row;
  uint32_t column;
};

// A whole, aligned run moves in vectors, and any other element by element. What lies past the
// view's edges reads as zero and is not written.
template <class Element, int kCount>
class Run {
  static constexpr int kBytes = sizeof(Element) * kCount;
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);
  static constexpr int kElementBits = 8 * sizeof(Element);

  using Bits = std::conditional_t<kPerWord == 1, uint32_t,
                                  std::conditional_t<kPerWord == 2, uint16_t, uint8_t>>;
  using Vector =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>;
  static constexpr int kVectors = kBytes / sizeof(Vector);

 public:
  static constexpr int kWords = kBytes / sizeof(uint32_t);

  alignas(Vector) uint32_t words[kWords] = {};

  static __device__ __forceinline__ void prefetch(const plan::View& view, Place place) {
    if (count_inside(view, place) > 0) {
      ptx::prefetch_to_l2(view.at<Bits>(place.matrix, place.row, place.column));
    }
  }

  __device__ __forceinline__ void load(const plan::View& view, Place place) {
    const Bits* source = view.at<Bits>(place.matrix, place.row, place.column);
    const int count = count_inside(view, place);
    if (is_vector(view, source, count)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        reinterpret_cast<Vector*>(words)[i] = reinterpret_cast<const Vector*>(source)[i];
      }
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, source += view.column_stride) {
        if (i < count) words[i / kPerWord] |= uint32_t{*source} << i % kPerWord * kElementBits;
      }
    }
  }

  __device__ __forceinline__ void store(const plan::View& view, Place place) const {
    Bits* target = view.at<Bits>(place.matrix, place.row, place.column);
    const int count = count_inside(view, place);
    if (is_vector(view, target, count)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        reinterpret_cast<Vector*>(target)[i] = reinterpret_cast<const Vector*>(words)[i];
      }
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, target += view.column_stride) {
        if (i < count)
          *target = static_cast<Bits>(words[i / kPerWord] >> i % kPerWord * kElementBits);
      }
    }
  }

  __device__ __forceinline__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) {
        values[i] = float_of(words[i]);
      } else {
        const float2 pair = ptx::unpack_halves<Element>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }

  __device__ __forceinline__ void pack(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) {
        words[i] = bits_of(values[i]);
      } else {
        words[i] = ptx::pack_halves<Element>(values[2 * i], values[2 * i + 1]);
      }
    }
  }

  // As bits, which order as the magnitudes do; NaN is the largest.
  [[nodiscard]] __device__ __forceinline__ uint32_t largest_magnitude() const {
    uint32_t largest = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) largest = ptx::larger_magnitudes<Element>(largest, words[i]);
    if constexpr (kPerWord == 1) {
      return largest;
    } else {
      largest = ptx::larger_magnitudes<Element>(largest, largest << 16);
      return magnitude_bits(ptx::unpack_halves<Element>(largest).y);
    }
  }

 private:
  static __device__ __forceinline__ int count_inside(const plan::View& view, Place place) {
    const bool has_row = place.row < static_cast<uint32_t>(view.rows);
    return has_row ? view.columns - static_cast<int>(place.column) : 0;
  }

  static __device__ __forceinline__ bool is_vector(const plan::View& view, const Bits* address,
                                                   int count) {
    return count >= kCount && view.column_stride == 1 &&
           reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
  }
};

// A row that no view has.
constexpr uint32_t kNoRow = 0x8000'0000;

__device__ __forceinline__ void prefetch_global_scale(const plan::QuantizedView& view) {
  if (view.global_scale.present() && blockIdx.x == 0 && threadIdx.x == 0) {
    ptx::prefetch_to_l2(view.global_scale.data);
  }
}

// The codes of `kCount` elements.
template <class Format, int kCount>
using CodeRun = Run<uint8_t, kCount / Format::Element::kPerByte>;

template <class Format, class Codes>
__device__ __forceinline__ void reorder_nibbles(Codes& codes, const plan::QuantizedView& view) {
  if (Format::Element::kPerByte == 2 && view.high_first) {
#pragma unroll
    for (uint32_t& word : codes.words) word = formats::swap_nibbles(word);
  }
}

}  // namespace ragtile::gpu
