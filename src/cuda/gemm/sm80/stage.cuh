// What the portable kernels keep in shared memory, and where in the operands it comes from.
#pragma once

#include "cuda/gemm/row_list.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/threads.cuh"
#include "ops/moe/interleaving.hpp"
#include "schedule/products.hpp"
#include "schedule/sm80.hpp"

namespace ragtile::gpu::sm80 {

struct Operands {
  View a;
  View a_scales;
  QuantizedView weights;
  Interleaving interleaving;
};

// Some rows by some n subtiles of one matrix of the weights. The pipeline runs through them all.
struct Work {
  RowList rows;
  int32_t matrix;
  uint32_t first_column;
  uint32_t end_column;
  KRange k;
};

// The part of the work that a stage holds.
struct StageCoordinate {
  const Operands& operands;
  const Work& work;
  uint32_t column;  // the n subtile's first
  int32_t index;    // along K
};

// The consumer warps come first, and as many producer warps follow.
template <class Geometry>
constexpr int kRoleThreads = Geometry::kWarps * kWarpThreads;
template <class Geometry>
constexpr int kBlockWarps = 2 * Geometry::kWarps;
template <class Geometry>
constexpr int kBlockThreads = kBlockWarps<Geometry> * kWarpThreads;

// For a launch bound. Most GPUs after sm_80 lack the shared memory for as many blocks.
template <class Geometry>
constexpr int kBoundBlocks =
#if __CUDA_ARCH__ == 800
    Geometry::kBlocksPerSm;
#else
    max(Geometry::kBlocksPerSm - 1, 1);
#endif

template <class Geometry>
__device__ __forceinline__ bool is_consumer() {
  return ptx::uniform(threadIdx.x < kRoleThreads<Geometry>);
}

template <class Geometry>
__device__ __forceinline__ uint32_t producer_thread() {
  return threadIdx.x % kRoleThreads<Geometry>;
}

template <class Geometry>
__device__ __forceinline__ void synchronize_roles() {
  ptx::barrier_sync<1, kBlockThreads<Geometry>>();
}

// A warp's MMAs along N, and the weight rows that each of its threads has in them.
template <class Geometry>
constexpr int kWarpProducts = Geometry::kWarpColumns / ptx::kMmaM;

template <class Geometry>
using Accumulators = ptx::Fragment<Geometry::kRows>[kWarpProducts<Geometry>];

// The place in a stage of a thread's weight row number `own`.
template <class Geometry>
__device__ __forceinline__ uint32_t own_place(int own = 0) {
  return threadIdx.x / kWarpThreads * Geometry::kWarpColumns + ptx::lane() / ptx::kRowLanes +
         own * 8;
}

// The column of the n subtile whose weights are at a place. With two products, the order makes a
// thread's four columns neighbours. It only permutes bits, so it can be applied to the parts of a
// sum.
template <class Geometry>
constexpr __device__ uint32_t column_at(uint32_t place) {
  return kWarpProducts<Geometry> == 1 ? place : place / 32 * 32 + place % 8 * 4 + place / 8 % 4;
}

// The stored weight row at a place. Columns past the last stand for the last, so they may be read.
template <class Geometry>
__device__ __forceinline__ uint32_t weight_row(const Operands& operands, uint32_t column,
                                               uint32_t place) {
  return operands.interleaving.stored_row(
      min<uint32_t>(column + column_at<Geometry>(place), operands.weights.data.rows - 1));
}

constexpr int kPieceBytes = sizeof(uint4);

// Rows of 16-byte pieces, swizzled so that eight neighbouring rows lie in different banks. A long
// row is cut into lines of 128 bytes, which lie in separate boxes.
template <int kRows, int kRowBytes>
class alignas(128) SharedMatrix {
  static constexpr int kPieces = kRowBytes / kPieceBytes;
  static constexpr int kLinePieces = min(kPieces, 8);

 public:
  // `right` and `down` are known at compile time, and are apart so that one register serves all
  // their values. `right` shares no bit with `piece`, and `down` is a multiple of 8.
  [[nodiscard]] __device__ __forceinline__ uint32_t address(uint32_t row, uint32_t piece,
                                                            int right = 0, int down = 0) const {
    const uint32_t swizzle = row / (8 / kLinePieces) % kLinePieces;
    const uint32_t own =
        ptx::shared_address(&pieces_[piece / kLinePieces][row][piece % kLinePieces ^ swizzle]);
    return (own ^ right % kLinePieces * kPieceBytes) +
           (right / kLinePieces * kRows + down) * sizeof pieces_[0][0];
  }

  template <class Element>
  [[nodiscard]] __device__ __forceinline__ Element* at(uint32_t row, uint32_t piece, int right = 0,
                                                       int down = 0) {
    return static_cast<Element*>(__cvta_shared_to_generic(address(row, piece, right, down)));
  }

  // How the producers share a copy. Each takes one piece of every kStep-th row.
  template <class Geometry>
  struct Copy {
    static constexpr int kStep = kRoleThreads<Geometry> / kPieces;
    static constexpr int kCount = ceil_div(kRows, kStep);

    static __device__ uint32_t first_row() { return producer_thread<Geometry>() / kPieces; }
    static __device__ uint32_t piece() { return threadIdx.x % kPieces; }

    // `source_of(rows_down)` is the address of one of the thread's pieces, if `has_row` says that
    // there is one. Rows that are left out keep their old bytes, which reach only results that are
    // dropped. Unless kWhole, bytes past `row_bytes` become zero.
    template <bool kWhole>
    static __device__ __forceinline__ void start(SharedMatrix& to, int32_t row_bytes, auto has_row,
                                                 auto source_of) {
      const int bytes =
          max(min(row_bytes - static_cast<int>(piece()) * kPieceBytes, kPieceBytes), 0);
#pragma unroll
      for (int down = 0; down < kCount * kStep; down += kStep) {
        const uint32_t target = to.address(first_row() + down % 8, piece(), 0, down - down % 8);
        if constexpr (kWhole) {
          ptx::cp_async_l2_128b_if(has_row(down), target, source_of(down));
        } else if (has_row(down)) {
          ptx::cp_async_partial(target, source_of(down), bytes);
        }
      }
    }
  };

 private:
  uint4 pieces_[kPieces / kLinePieces][kRows][kLinePieces];
};

// Gives the address that this lane passes to ldmatrix, for each MMA of one of its warp's products.
template <class Geometry>
__device__ __forceinline__ auto matrices_of(const auto& weights, int product) {
  return [&weights, product](int mma) {
    const uint32_t place = threadIdx.x / kWarpThreads * Geometry::kWarpColumns + ptx::lane() % 16;
    return weights.address(place, ptx::lane() / 16, 2 * mma, product * ptx::kMmaM);
  };
}

}  // namespace ragtile::gpu::sm80
