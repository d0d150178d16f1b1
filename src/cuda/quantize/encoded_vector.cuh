#pragma once

#include "cuda/common/vector.cuh"

namespace ragtile::gpu {

// The codes of kCount neighbouring elements of one block, with its scale. A coordinate's column
// counts elements, and its row must exist.
template <class Format, int kCount>
class EncodedVector {
  using Codes = CodeVector<Format, kCount>;

 public:
  static __device__ __forceinline__ void prefetch(const QuantizedView& q, Coordinate first) {
    // One row asks for a shared scale, or all would queue at its line.
    if ((q.scales.row_stride == 0 ? first.row : first.row % Format::kBlockRows) == 0)
      ptx::prefetch_to_l2(
          q.record_at<Format>(first.matrix, block_row(first), block_column(q, first)));
    Codes::prefetch(q.data, codes_of(first));
  }

  __device__ __forceinline__ void load(const QuantizedView& q, Coordinate first) {
    scale_ = q.load_scale<Format>(first.matrix, block_row(first), block_column(q, first));
    codes_.load(q.data, codes_of(first));
  }

  __device__ __forceinline__ void decode(const QuantizedView& q, formats::ScaleContext context,
                                         float (&values)[kCount]) {
    reorder_nibbles<Format>(codes_, q);
#pragma unroll
    for (int word = 0; word < Codes::kWords; ++word) {
      ptx::decode_word(typename Format::Element{}, codes_.words[word],
                       &values[word * kCount / Codes::kWords]);
    }
    const float effective_scale = formats::decoding_scale<Format>(scale_, context);
#pragma unroll
    for (float& value : values)
      value = formats::less_zero_point<Format>(value, scale_) * effective_scale;
  }

 private:
  static __device__ __forceinline__ Coordinate codes_of(Coordinate first) {
    return {first.matrix, first.row, first.column / Format::Element::kPerByte};
  }

  static __device__ uint32_t block_row(Coordinate first) { return first.row / Format::kBlockRows; }
  static __device__ uint32_t block_column(const QuantizedView& q, Coordinate first) {
    return ::min(first.column, q.columns - 1) / Format::kBlockColumns;
  }

  Codes codes_;
  typename Format::Scale scale_;
};

}  // namespace ragtile::gpu
