// Takes a warp's 16 staged rows to the output. Warps do not wait for each other.
#pragma once

#include "cuda/gemm/storage.cuh"

namespace ragtile::gpu {

using plan::Destination;

template <class OutType, class Tiling, class Product>
class Outbox {
 public:
  using Out = OutType;

  __device__ Outbox(const GemmParameters& parameters, Staging<Tiling>& staging)
      : parameters_(parameters), staging_(staging) {}

  __device__ __forceinline__ void wait_for_staging() const {
    ptx::wait_until_stores_have_read();
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ bool adds() const {
    return Product::kRaggedDepth && sizeof(Out) == sizeof(float) && parameters_.problem.accumulate;
  }

 protected:
  static constexpr int kBoxColumns =
      lesser(int{plan::kSharedRowBytes / sizeof(Out)}, Tiling::kPanelColumns);
  static constexpr int kStagingBoxes =
      lesser(Staging<Tiling>::kBoxes, Tiling::kPanelColumns / kBoxColumns);
  static constexpr int kPassColumns = kStagingBoxes * kBoxColumns;

  __device__ __forceinline__ void send(const Destination& to) const {
    ptx::fence_before_copies();
    __syncwarp();
    if (parameters_.has_store_pool) {
      store_by_pool(to);
    } else {
      store_by_element(to);
    }
  }

  const GemmParameters& parameters_;
  Staging<Tiling>& staging_;

 private:
  __device__ __forceinline__ void store_by_pool(const Destination& to) const {
    if (!ptx::elect_one()) return;
    const auto [entry, second_row] = plan::plan_store(to.rows);
    const CUtensorMap& map = parameters_.store_pool[entry];
#pragma unroll
    for (int box = 0; box < kStagingBoxes; ++box) {
      const int column = to.column + box * kBoxColumns;
      const uint8_t* source = staging_.boxes[box].bytes;
      const ptx::BoxStart start{column, to.row, Product::out_matrix(to.group)};
      ptx::store_box(map, start, source);
      if (second_row > 0) {
        ptx::store_box(map, {column, start.row + second_row, start.matrix},
                       source + second_row * plan::kSharedRowBytes);
      }
    }
    ptx::commit_stores();
  }

  __device__ __forceinline__ void store_by_element(const Destination& to) const {
    const plan::View& out = parameters_.problem.out;
    const int columns = lesser(out.columns - to.column, kPassColumns);
#pragma unroll 1
    for (int i = ptx::fresh_lane(); i < to.rows * kPassColumns; i += kWarpThreads) {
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

}  // namespace ragtile::gpu
