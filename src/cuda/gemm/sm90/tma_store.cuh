// Stores a warp's 16 staged rows to the output. Warps do not wait for each other.
#pragma once

#include "cuda/gemm/sm90/warps.cuh"

namespace ragtile::gpu::sm90 {

// One warp's buffer between its accumulators and the output. It holds an n subtile of 16-bit
// results.
template <class Geometry>
struct Staging {
  static constexpr int kBoxes = ceil_div(Geometry::kSubtileColumns * 2, kSharedRowBytes);
  Box<kWarpRows> boxes[kBoxes];
};

template <class OutType, class Geometry, class Product>
class TileStore {
 public:
  using Out = OutType;

  __device__ TileStore(const GemmParameters& parameters, Staging<Geometry>& staging)
      : parameters_(parameters), staging_(staging) {}

  __device__ __forceinline__ void wait_for_staging() const {
    ptx::tma_store_wait_group_read();
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ bool adds() const {
    return kCanAccumulate<Product, Out> && parameters_.problem.accumulate;
  }

 protected:
  static constexpr int kBoxColumns =
      min(int{kSharedRowBytes / sizeof(Out)}, Geometry::kSubtileColumns);
  static constexpr int kStagingBoxes =
      min(Staging<Geometry>::kBoxes, Geometry::kSubtileColumns / kBoxColumns);
  static constexpr int kPassColumns = kStagingBoxes * kBoxColumns;

  __device__ __forceinline__ void send(const Destination& to) const {
    ptx::fence_proxy_async();
    __syncwarp();
    if (parameters_.has_tma_store) {
      store_by_tma(to);
    } else if (kBoxPieces < kSharedRowBytes / sizeof(uint4) &&
               has_whole_vectors(parameters_.problem.out)) {
      store_by_vector(to);
    } else {
      store_by_element(to);
    }
  }

  const GemmParameters& parameters_;
  Staging<Geometry>& staging_;

 private:
  static constexpr int kPieceColumns = sizeof(uint4) / sizeof(Out);
  static constexpr int kBoxPieces = kBoxColumns / kPieceColumns;

  __device__ __forceinline__ void store_by_tma(const Destination& to) const {
    if (!ptx::elect_one()) return;
    const auto [entry, second_row] = plan_store<StorePool>(to.rows);
    const CUtensorMap& map = parameters_.store_pool[entry];
#pragma unroll
    for (int box = 0; box < kStagingBoxes; ++box) {
      const int column = to.column + box * kBoxColumns;
      const uint8_t* source = staging_.boxes[box].bytes;
      const ptx::BoxStart start{column, to.row, Product::out_matrix(to.group)};
      ptx::tma_store(map, start, source);
      if (second_row > 0) {
        ptx::tma_store(map, {column, start.row + second_row, start.matrix},
                       source + second_row * kSharedRowBytes);
      }
    }
    ptx::tma_store_commit_group();
  }

  // For an n subtile that is narrower than a TMA box.
  __device__ __forceinline__ void store_by_vector(const Destination& to) const {
    const View out = parameters_.problem.out.with_dense_rows();
    const uint32_t lane = ptx::laneid();
    const int column = to.column + lane % kBoxPieces * kPieceColumns;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpThreads / kBoxPieces) {
      const int row = first + lane / kBoxPieces;
      const uint8_t* const source = staging_.boxes[0].bytes + ptx::swizzled(row, lane % kBoxPieces);
      if (row < to.rows && column < out.columns) {
        *reinterpret_cast<uint4*>(out.at<Out>(Product::out_matrix(to.group), to.row + row,
                                              column)) = *reinterpret_cast<const uint4*>(source);
      }
    }
  }

  __device__ __forceinline__ void store_by_element(const Destination& to) const {
    const View& out = parameters_.problem.out;
    const int columns = min(out.columns - to.column, kPassColumns);
#pragma unroll 1
    for (int i = ptx::laneid(); i < to.rows * kPassColumns; i += kWarpThreads) {
      const uint32_t row = static_cast<uint32_t>(i) / kPassColumns;
      const int column = static_cast<uint32_t>(i) % kPassColumns;
      const uint32_t byte = column % kBoxColumns * sizeof(Out);
      const uint8_t* source =
          staging_.boxes[column / kBoxColumns].bytes + ptx::swizzled(row, byte / 16) + byte % 16;
      if (column < columns) {
        const Out& value = *reinterpret_cast<const Out*>(source);
        const auto target = [&] {
          return out.at<Out>(Product::out_matrix(to.group), to.row + row, to.column + column);
        };
        if (adds()) {
          *target() = Out::from(target()->value() + value.value());
        } else {
          *target() = value;
        }
      }
    }
  }
};

}  // namespace ragtile::gpu::sm90
