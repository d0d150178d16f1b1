// A thread block quantizes a patch of 128 by 128 along its rows and along its columns, both from
// the same registers. A warp holds 16 rows, and each of its lanes four columns of them.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/training/patch_blocks.cuh"
#include "formats/table.hpp"

namespace ragtile::gpu {

constexpr int kRowsEach = kPatchSide / kPatchWarps;
constexpr int kColumnsEach = kPatchSide / kWarpThreads;

// What concerns a column is kept in the order of lanes, so that a warp uses every bank.
struct PatchShared {
  uint32_t row_amax[kPatchSide];
  uint32_t column_amax[kPatchWarps][kPatchSide];
  BlockEncoder encoders[2 * kPatchSide];  // of the rows, then of the columns
  Vector<uint8_t, kRowsEach> transposed[kPatchSide][kPatchWarps];

  static __device__ int place_of_column(int own) { return own * kWarpThreads + ptx::lane(); }
  static __device__ int column_at(int place) {
    return place % kWarpThreads * kColumnsEach + place / kWarpThreads;
  }
  __device__ Vector<uint8_t, kRowsEach>& codes_of(int column, int warp) {
    return transposed[column][warp ^ column / kColumnsEach % kPatchWarps];
  }
};

// What a thread holds of a patch.
template <class Input>
using PatchValues = VectorStack<Input, kColumnsEach, kRowsEach>;

// Where in the patch a thread's values start.
__device__ __forceinline__ Coordinate first_held(int warp) {
  return {0, static_cast<uint32_t>(warp * kRowsEach),
          static_cast<uint32_t>(ptx::laneid() * kColumnsEach)};
}

// The whole thread block calls `run`. One run may follow another with no barrier between them.
template <class Input>
class PatchQuantizer {
 public:
  __device__ PatchQuantizer(const PatchValues<Input>& values, const Fp8Copies& copies,
                            const Patch& patch, PatchShared& shared, int warp)
      : values_(values),
        copies_(copies),
        patch_(patch),
        shared_(shared),
        warp_(warp),
        has_rows_(warp_ * kRowsEach < patch.band.rows) {}

  __device__ __forceinline__ void run() {
    if (copies_.straight.data.present() && !copies_.straight.is_128x128) find_row_amax();
    const uint32_t amax = team_max<kPatchThreads>(find_column_amax());  // has a barrier
    choose_scale(amax);
    __syncthreads();
    if (copies_.transposed.data.present()) encode_columns();
    if (copies_.straight.data.present() && has_rows_) write_rows();
    if (!copies_.transposed.data.present()) return;
    __syncthreads();
    write_columns();
  }

 private:
  [[nodiscard]] __device__ Coordinate first() const { return first_held(warp_); }

  __device__ __forceinline__ void find_row_amax() {
    uint32_t kept = 0;
    if (has_rows_) {
#pragma unroll
      for (int row = 0; row < kRowsEach; ++row) {
        const uint32_t amax = __reduce_max_sync(kAllLanes, values_.rows[row].amax_bits());
        if (ptx::lane() == row) kept = amax;
      }
    }
    if (ptx::lane() < kRowsEach) shared_.row_amax[first().row + ptx::lane()] = kept;
  }

  // Returns the largest of all the thread's values.
  __device__ __forceinline__ uint32_t find_column_amax() {
    Vector<Input, kColumnsEach> amax = values_.rows[0];
#pragma unroll
    for (int row = 1; row < kRowsEach; ++row) {
#pragma unroll
      for (int i = 0; i < amax.kWords; ++i) {
        amax.words[i] = ptx::max_abs<Input>(amax.words[i], values_.rows[row].words[i]);
      }
    }
    float numbers[kColumnsEach];
    amax.unpack(numbers);
#pragma unroll
    for (int own = 0; own < kColumnsEach; ++own) {
      shared_.column_amax[warp_][PatchShared::place_of_column(own)] = magnitude_bits(numbers[own]);
    }
    return amax.amax_bits();
  }

  // There are as many threads as rows and columns, so each division is done once.
  __device__ __forceinline__ void choose_scale(uint32_t patch_amax) {
    const int place = static_cast<int>(threadIdx.x % kPatchSide);
    const auto choose = [&](const BlockFp8View& out, int row, uint32_t own_amax) {
      const BlockEncoder encoder(float_of(out.is_128x128 ? patch_amax : own_amax),
                                 copies_.pow2_scales);
      shared_.encoders[threadIdx.x] = encoder;
      if (row < out.scales.rows) *out.scales.at<formats::Float32>(0, row, 0) = encoder.scale();
    };
    if (threadIdx.x < kPatchSide) {
      if (!copies_.straight.data.present()) return;
      choose(patch_.in_straight(copies_.straight), place, shared_.row_amax[place]);
    } else if (copies_.transposed.data.present()) {
      uint32_t amax = 0;
#pragma unroll
      for (const auto& by_warp : shared_.column_amax) amax = max(amax, by_warp[place]);
      choose(patch_.in_transposed(copies_.transposed), PatchShared::column_at(place), amax);
    }
  }

  __device__ __forceinline__ void write_rows() const {
    VectorStack<uint8_t, kColumnsEach, kRowsEach> codes;
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      float numbers[kColumnsEach];
      values_.rows[row].unpack(numbers);
      codes.rows[row] = shared_.encoders[warp_ * kRowsEach + row].encode(numbers);
    }
    codes.store(patch_.in_straight(copies_.straight).data.with_dense_rows(), first());
  }

  __device__ __forceinline__ void encode_columns() const {
#pragma unroll
    for (int own = 0; own < kColumnsEach; ++own) {
      Vector<uint8_t, kRowsEach> codes;
      if (has_rows_) {
        float column[kRowsEach];
#pragma unroll
        for (int row = 0; row < kRowsEach; ++row) {
          float numbers[kColumnsEach];
          values_.rows[row].unpack(numbers);
          column[row] = numbers[own];
        }
        codes = shared_.encoders[kPatchSide + PatchShared::place_of_column(own)].encode(column);
      }
      shared_.codes_of(first().column + own, warp_) = codes;
    }
  }

  // Neighbouring lanes take the codes of one column, to write whole lines.
  __device__ __forceinline__ void write_columns() const {
    const uint32_t first_column = threadIdx.x / kPatchWarps * kColumnsEach;
    const uint32_t warp = threadIdx.x % kPatchWarps;
    VectorStack<uint8_t, kRowsEach, kColumnsEach> codes;
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) codes.rows[i] = shared_.codes_of(first_column + i, warp);
    codes.store(patch_.in_transposed(copies_.transposed).data.with_dense_rows(),
                {0, first_column, warp * kRowsEach});
  }

  const PatchValues<Input>& values_;
  const Fp8Copies& copies_;
  const Patch& patch_;
  PatchShared& shared_;
  int warp_;
  bool has_rows_;
};

}  // namespace ragtile::gpu
