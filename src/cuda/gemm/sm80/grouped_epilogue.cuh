// Chooses the epilogue of the portable grouped kernel when it runs, so that few kernels are built.
#pragma once

#include "cuda/common/block_fp8.cuh"
#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/gemm/transposed_epilogues.cuh"

namespace ragtile::gpu::sm80 {

struct GroupedParameters : Operands {
  GemmProblem problem;
  const int32_t* row_tokens;
  uint32_t* counter;
  bool is_gated;
  // As in GatedOutput.
  Gating gating;
  View out_scales;
  View preactivations;
};

// Where a tile's activations wait to be quantized. They are one k block of the next GEMM's rows.
template <class Geometry>
struct Activations {
  static constexpr int kRowStride = kBlockK + 16;  // spreads a warp's rows over the banks

  alignas(16) formats::BFloat16 rows[Geometry::kRows][kRowStride];
};

template <Family Pair, GemmProduct Product>
class GroupedEpilogue {
  using Geometry = typename Pair::Geometry;
  using Gated = GatedTransposedEpilogue<GroupedParameters>;
  static constexpr int kRows = Geometry::kRows;

 public:
  static constexpr bool kCanQuantize =
      std::same_as<typename Pair::Decoder::Format, formats::Fp8_1x128> && !Product::kKGrouped;
  static_assert(!kCanQuantize || Geometry::kTileColumns == 2 * kBlockK);

  static RAGTILE_HOST_DEVICE bool quantizes(const GroupedParameters& parameters) {
    return kCanQuantize && parameters.out_scales.present();
  }

  __device__ GroupedEpilogue(const GroupedParameters& parameters, const Tile& tile,
                             Activations<Geometry>& activations)
      : parameters_(parameters), tile_(tile), activations_(activations) {}

  __device__ __forceinline__ void store(uint32_t column,
                                        const TransposedAccumulator<kRows>& accumulator) const {
    const int own_row = ptx::laneid() % ptx::kRowLanes * 2;
    const ThreadPatch patch{static_cast<uint32_t>(tile_.group),
                            column + column_at<Geometry>(own_place<Geometry>()),
                            static_cast<uint32_t>(tile_.row + own_row), tile_.rows - own_row, 0};
    ColumnFloats scales;
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      const uint32_t row = weight_row<Geometry>(parameters_, column, own_place<Geometry>(i));
      scales[i] =
          Pair::Decoder::kShrunkBy *
          parameters_.weights.template context<typename Pair::Decoder::Format>(patch.group, row)
              .global_scale;
    }
    if (!Product::kKGrouped && parameters_.is_gated) return store_gated(patch, accumulator, scales);
    visit_float(parameters_.problem.out.dtype, [&]<class Out>(Out) {
      PlainTransposedEpilogue<Out, GroupedParameters, Product>::template store_to<kRows>(
          afresh(parameters_.problem.out), parameters_.problem, patch, accumulator, scales);
    });
  }

  // A barrier must lie between this and any `store`, of this tile or the next.
  __device__ __forceinline__ void finish() const {
    if (!quantizes(parameters_)) return;
    constexpr int kLength = kPieceBytes / sizeof(formats::BFloat16);
    constexpr int kTeam = kBlockK / kLength;
    const int own = static_cast<int>(threadIdx.x % kTeam) * kLength;
    const int32_t k_block = tile_.column / Geometry::kTileColumns;
    const View out = parameters_.problem.out.with_dense_rows();
    for (int first = 0; first < tile_.rows; first += kRoleThreads<Geometry> / kTeam) {
      const int row = first + static_cast<int>(threadIdx.x / kTeam);
      Vector<formats::BFloat16, kLength> part;
      if (row < tile_.rows) part.load_whole(&activations_.rows[row][own]);
      const auto [codes, scale] = quantize_in_teams(part);
      if (row >= tile_.rows) continue;
      codes.store_whole(out.at<formats::E4M3>(0, tile_.row + row, k_block * kBlockK + own));
      if (own == 0) *parameters_.out_scales.template at<float>(0, tile_.row + row, k_block) = scale;
    }
  }

 private:
  // Otherwise the compiler would keep every row's offset in registers through the main loop. An
  // output's row stride fits 32 bits, since it is contiguous or nearly so.
  static __device__ __forceinline__ View afresh(View out) {
    auto row_stride = static_cast<uint32_t>(out.row_stride);
    ptx::keep_in_register(row_stride);
    out.row_stride = row_stride;
    return out.with_dense_rows();
  }

  __device__ __forceinline__ void store_gated(ThreadPatch patch,
                                              const TransposedAccumulator<kRows>& accumulator,
                                              const ColumnFloats& scales) const {
    Gated::Preactivations<kRows> inputs;
    Gated::preactivate<kRows>(parameters_, patch, accumulator, scales, inputs);
    View out = afresh(parameters_.problem.out);
    if (quantizes(parameters_)) {
      if (parameters_.preactivations.present()) keep(patch, inputs);
      out = {activations_.rows,
             RAGTILE_DTYPE_BFLOAT16,
             1,
             kRows,
             kBlockK,
             0,
             Activations<Geometry>::kRowStride,
             1};
      patch.first_row -= tile_.row;
      patch.column -= tile_.column;
    }
    Gated::gate(parameters_.gating, out, patch, inputs);
  }

  // The gate columns come first.
  __device__ __forceinline__ void keep(const ThreadPatch& patch,
                                       const Gated::Preactivations<kRows>& inputs) const {
    const View out = afresh(parameters_.preactivations);
#pragma unroll
    for (int i = 0; i < kRows / ptx::kRowLanes; ++i) {
      if (patch.row_of(i) >= patch.rows) continue;
      auto* const gates = out.at<uint16_t>(0, patch.first_row + patch.row_of(i), patch.column / 2);
      const auto [first, second] = inputs[i].words;
      *reinterpret_cast<uint32_t*>(gates) = ptx::prmt(first, second, 0x5410);
      *reinterpret_cast<uint32_t*>(gates + out.columns / 2) = ptx::prmt(first, second, 0x7632);
    }
  }

  const GroupedParameters& parameters_;
  const Tile& tile_;
  Activations<Geometry>& activations_;
};

}  // namespace ragtile::gpu::sm80
