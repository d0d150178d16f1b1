// A vector is a few neighbouring elements of a row, packed in one thread's registers.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/threads.cuh"
#include "formats/quantized_view.hpp"

namespace ragtile::gpu {

struct Coordinate {
  uint32_t matrix;
  uint32_t row;
  uint32_t column;
};

// A whole, aligned vector moves in wide accesses, and any other moves element by element. What lies
// past the view's edges reads as zero and is not written.
template <class Element, int kCount>
class Vector {
  static constexpr int kBytes = sizeof(Element) * kCount;
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);
  static constexpr int kElementBits = 8 * sizeof(Element);

  using Bits = std::conditional_t<kPerWord == 1, uint32_t,
                                  std::conditional_t<kPerWord == 2, uint16_t, uint8_t>>;
  using Access =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>;
  static constexpr int kAccesses = kBytes / sizeof(Access);

 public:
  static constexpr int kWords = kBytes / sizeof(uint32_t);

  alignas(Access) uint32_t words[kWords] = {};

  static __device__ __forceinline__ void prefetch(const View& view, Coordinate coordinate) {
    if (count_inside(view, coordinate) > 0) {
      ptx::prefetch_to_l2(view.at<Bits>(coordinate.matrix, coordinate.row, coordinate.column));
    }
  }

  __device__ __forceinline__ void load(const View& view, Coordinate coordinate) {
    const Bits* source = view.at<Bits>(coordinate.matrix, coordinate.row, coordinate.column);
    const int count = count_inside(view, coordinate);
    if (is_whole(view, source, count)) {
      load_whole(source);
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, source += view.column_stride) {
        if (i < count) words[i / kPerWord] |= uint32_t{*source} << i % kPerWord * kElementBits;
      }
    }
  }

  __device__ __forceinline__ void store(const View& view, Coordinate coordinate) const {
    Bits* target = view.at<Bits>(coordinate.matrix, coordinate.row, coordinate.column);
    const int count = count_inside(view, coordinate);
    if (is_whole(view, target, count)) {
      store_whole(target);
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, target += view.column_stride) {
        if (i < count)
          *target = static_cast<Bits>(words[i / kPerWord] >> i % kPerWord * kElementBits);
      }
    }
  }

  // Whether `view` has a whole, aligned vector at this column of each of its rows.
  static __device__ __forceinline__ bool is_whole_in_every_row(const View& view, uint32_t column) {
    return is_whole(view, view.at<Bits>(0, 0, column), view.columns - static_cast<int>(column)) &&
           view.row_stride * sizeof(Element) % sizeof(Access) == 0;
  }

  __device__ __forceinline__ void load_whole(const void* source) {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      reinterpret_cast<Access*>(words)[i] = static_cast<const Access*>(source)[i];
    }
  }

  // For data that is read once: it leaves the L2 first, so what the last kernel wrote can stay.
  __device__ __forceinline__ void stream_whole(const void* source) {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      reinterpret_cast<Access*>(words)[i] = __ldcs(static_cast<const Access*>(source) + i);
    }
  }

  __device__ __forceinline__ void store_whole(void* target) const {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      static_cast<Access*>(target)[i] = reinterpret_cast<const Access*>(words)[i];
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
  [[nodiscard]] __device__ __forceinline__ uint32_t amax_bits() const {
    uint32_t amax = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) amax = ptx::max_abs<Element>(amax, words[i]);
    if constexpr (kPerWord == 1) {
      return amax;
    } else {
      amax = ptx::max_abs<Element>(amax, amax << 16);
      return magnitude_bits(ptx::unpack_halves<Element>(amax).y);
    }
  }

 private:
  static __device__ __forceinline__ int count_inside(const View& view, Coordinate coordinate) {
    const bool has_row = coordinate.row < static_cast<uint32_t>(view.rows);
    return has_row ? view.columns - static_cast<int>(coordinate.column) : 0;
  }

  static __device__ __forceinline__ bool is_whole(const View& view, const Bits* address,
                                                  int count) {
    return count >= kCount && view.column_stride == 1 &&
           reinterpret_cast<uintptr_t>(address) % sizeof(Access) == 0;
  }
};

// The vectors at one column of neighbouring rows of a matrix, whose edges are checked once for all.
template <class Element, int kCount, int kRows>
struct VectorStack {
  Vector<Element, kCount> rows[kRows];

  __device__ __forceinline__ void load(const View& view, Coordinate first) {
    for_each(
        view, first, [](auto& vector, const Element* source) { vector.load_whole(source); },
        [&](auto& vector, Coordinate coordinate) { vector.load(view, coordinate); });
  }

  __device__ __forceinline__ void store(const View& view, Coordinate first) {
    for_each(
        view, first, [](const auto& vector, Element* target) { vector.store_whole(target); },
        [&](const auto& vector, Coordinate coordinate) { vector.store(view, coordinate); });
  }

  __device__ __forceinline__ void transpose(Vector<Element, kRows> (&columns)[kCount]) const {
#pragma unroll
    for (int column = 0; column < kCount; ++column) {
#pragma unroll
      for (int word = 0; word < Vector<Element, kRows>::kWords; ++word) {
        if constexpr (sizeof(Element) == sizeof(uint32_t)) {
          columns[column].words[word] = rows[word].words[column];
        } else {
          static_assert(sizeof(Element) == sizeof(uint16_t));
          columns[column].words[word] =
              __byte_perm(rows[2 * word].words[column / 2], rows[2 * word + 1].words[column / 2],
                          column % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    }
  }

 private:
  template <class Whole, class Any>
  __device__ __forceinline__ void for_each(const View& view, Coordinate first, Whole whole,
                                           Any any) {
    if (Vector<Element, kCount>::is_whole_in_every_row(view, first.column)) {
      const int inside = view.rows - static_cast<int>(first.row);
      Element* next = view.at<Element>(0, first.row, first.column);
#pragma unroll
      for (int i = 0; i < kRows; ++i, next += view.row_stride) {
        if (i < inside) whole(rows[i], next);
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kRows; ++i) any(rows[i], {0, first.row + i, first.column});
    }
  }
};

// A row that no view has.
constexpr uint32_t kNoRow = 0x8000'0000;

__device__ __forceinline__ void prefetch_global_scale(const QuantizedView& view) {
  if (view.global_scale.present() && blockIdx.x == 0 && threadIdx.x == 0) {
    ptx::prefetch_to_l2(view.global_scale.data);
  }
}

// The codes of `kCount` elements.
template <class Format, int kCount>
using CodeVector = Vector<uint8_t, kCount / Format::Element::kPerByte>;

template <class Format, class Codes>
__device__ __forceinline__ void reorder_nibbles(Codes& codes, const QuantizedView& view) {
  if (Format::Element::kPerByte == 2 && view.high_first) {
#pragma unroll
    for (uint32_t& word : codes.words) word = formats::swap_nibbles(word);
  }
}

}  // namespace ragtile::gpu
