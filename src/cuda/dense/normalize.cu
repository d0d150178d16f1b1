// The norm as a kernel of its own, with a block for each token.
#include "cuda/dense/normalizer.cuh"

namespace ragtile::gpu {
namespace {

constexpr int kMostKBlocks = RAGTILE_MAX_NORM_COLUMNS / kBlockK;

template <class Weight, bool kWhole>
__global__ void __launch_bounds__(kMostKBlocks* kPieceTeam)
    normalize_kernel(const __grid_constant__ Normalize op) {
  __shared__ float squares[kMostKBlocks];
  Normalizer<1, Weight, kWhole> rows(op, blockIdx.x, 1, ceil_div(op.x.columns, kBlockK),
                                     blockDim.x);
  ptx::griddepcontrol_wait();
  rows.start();
  rows.finish(squares, true, [&](Coordinate at, const RowPiece& piece) {
    rows.store_plain(at, piece);
    rows.store_fp8(at, piece);
  });
}

}  // namespace

void run(const Normalize& op, Queue queue) {
  if (op.x.empty()) return;
  const DeviceScope scope(queue);
  // Even with no norm, this kernel is the quicker one for few rows.
  if (!op.norm.present() && (op.x.rows > scope.sms(0) || op.x.columns > RAGTILE_MAX_NORM_COLUMNS))
    return run(QuantizeProblem::for_gemm(op.x, op.fp8), queue);
  const int threads = round_up(ceil_div(op.x.columns, kBlockK) * kPieceTeam, kWarpThreads);
  visit_float(op.norm.weight.dtype, [&]<class Weight>(Weight) {
    launch(scope,
           op.has_whole_pieces() ? normalize_kernel<Weight, true> : normalize_kernel<Weight, false>,
           {dim3(op.x.rows), threads}, op);
  });
}

}  // namespace ragtile::gpu
