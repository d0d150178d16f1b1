// A thread block takes a patch of the activations. It loads all three inputs at once, turns them
// into its three results, and quantizes each of those in turn.
#include "cuda/ptx/math.cuh"
#include "cuda/training/patch_quantizer.cuh"

namespace ragtile::gpu {
namespace {

using Half = formats::BFloat16;
using Values = PatchValues<Half>;

// The rows of a band, where a thread's values start at `first`.
class HeldHalves {
 public:
  __device__ HeldHalves(const Halves& halves, const Patch& patch, Coordinate first)
      : interleaved_(halves.up_rows == UpRows::kInterleaved),
        first_(band_of(halves.first, patch)),
        second_(band_of(interleaved_ ? halves.first : halves.second, patch)),
        row_(first.row),
        column_((patch.column + first.column) * (interleaved_ ? 2 : 1)) {}

  __device__ __forceinline__ void load(Values& gate, Values& up) const {
    gate.load(first_, {0, row_, column_});
    up.load(second_, {0, row_, second_column()});
  }

  // Apart from `load`, so that other loads can start before it waits.
  __device__ __forceinline__ void separate(Values& gate, Values& up) const {
    if (!interleaved_) return;
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) {
      const auto [a, b] = gate.rows[row].words;
      const auto [c, d] = up.rows[row].words;
      gate.rows[row] = {{lows(a, b), lows(c, d)}};
      up.rows[row] = {{highs(a, b), highs(c, d)}};
    }
  }

  __device__ __forceinline__ void store(Values gate, Values up) const {
    if (interleaved_) {
#pragma unroll
      for (int row = 0; row < kRowsEach; ++row) {
        const auto [a, b] = gate.rows[row].words;
        const auto [c, d] = up.rows[row].words;
        gate.rows[row] = {{lows(a, c), highs(a, c)}};
        up.rows[row] = {{lows(b, d), highs(b, d)}};
      }
    }
    gate.store(first_, {0, row_, column_});
    up.store(second_, {0, row_, second_column()});
  }

 private:
  static __device__ View band_of(const View& view, const Patch& patch) {
    return view.window(0, patch.band.row, 0, patch.band.rows, view.columns).with_dense_rows();
  }
  static __device__ uint32_t lows(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
  static __device__ uint32_t highs(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

  [[nodiscard]] __device__ uint32_t second_column() const {
    return column_ + (interleaved_ ? kColumnsEach : 0);
  }

  bool interleaved_;
  View first_;
  View second_;
  uint32_t row_;
  uint32_t column_;
};

// Each thread's own values of a patch, where a loop can index them.
class Parked {
 public:
  __device__ __forceinline__ void put(const Values& values) {
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) rows_[row][threadIdx.x] = values.rows[row];
  }

  [[nodiscard]] __device__ __forceinline__ Values take() const {
    Values values;
#pragma unroll
    for (int row = 0; row < kRowsEach; ++row) values.rows[row] = rows_[row][threadIdx.x];
    return values;
  }

  __device__ __forceinline__ void read(int row, float (&values)[kColumnsEach]) const {
    const Row vector = rows_[row][threadIdx.x];
    vector.unpack(values);
  }

  __device__ __forceinline__ void write(int row, const float (&values)[kColumnsEach]) {
    Row vector;
    vector.pack(values);
    rows_[row][threadIdx.x] = vector;
  }

 private:
  using Row = Vector<Half, kColumnsEach>;

  Row rows_[kRowsEach][kPatchThreads];
};

// `dy` turns into the weighted activations, and the others into their gradients.
struct Shared {
  Parked dy;
  Parked gate;
  Parked up;

  // It takes the place of the activations, which are quantized first.
  __device__ PatchShared& quantizer() { return reinterpret_cast<PatchShared&>(dy); }
  static_assert(sizeof(PatchShared) <= sizeof(Parked));
};

__device__ __forceinline__ void load_inputs(const ActivationGradient& op, const Patch& patch,
                                            Coordinate first, Shared& shared) {
  Values gate;
  Values up;
  Values dy;
  const HeldHalves inputs(op.preactivations, patch, first);
  inputs.load(gate, up);
  dy.load(patch.of(op.dy).with_dense_rows(), first);
  inputs.separate(gate, up);
  if (op.preactivations.up_rows == UpRows::kNone) {
#pragma unroll
    for (auto& row : up.rows) row.pack({1, 1, 1, 1});
  }
  shared.gate.put(gate);
  shared.up.put(up);
  shared.dy.put(dy);
}

// With only two blocks on an SM, memory would idle while both compute. So each asks the L2 for its
// patch of the rows that blocks will start on soon. A thread takes one line of each input.
__device__ __forceinline__ void prefetch_for_later_block(const ActivationGradient& op,
                                                         const Patch& patch) {
  constexpr int kBlocksAhead = 256;
  constexpr int kLineColumns = kPatchSide / 2;
  if (threadIdx.x / 2 >= patch.band.rows) return;
  const uint32_t row = patch.band.row + threadIdx.x / 2 +
                       kBlocksAhead * kPatchSide * kPatchSide / op.patches.columns;
  const uint32_t column = patch.column + threadIdx.x % 2 * kLineColumns;
  const auto prefetch = [&](const View& view, uint32_t first) {
    Vector<Half, kColumnsEach>::prefetch(view, {0, row, first});
  };
  const Halves& halves = op.preactivations;
  const bool interleaved = halves.up_rows == UpRows::kInterleaved;
  prefetch(halves.first, interleaved ? 2 * column : column);
  prefetch(interleaved ? halves.first : halves.second,
           interleaved ? 2 * column + kLineColumns : column);
  prefetch(op.dy, column);
}

// Returns the thread's part of the row's dot product.
__device__ __forceinline__ float differentiate(const Gating& known, float weight, int row,
                                               Shared& shared) {
  float gate[kColumnsEach];
  float up[kColumnsEach];
  float outer[kColumnsEach];
  shared.gate.read(row, gate);
  shared.up.read(row, up);
  shared.dy.read(row, outer);
  float dot_product = 0;
#pragma unroll
  for (int i = 0; i < kColumnsEach; ++i) {
    const auto [activation, gradient] = ActivationGradient::terms<ptx::ApproximateMath>(
        known, {gate[i], up[i]}, outer[i], weight, dot_product);
    gate[i] = gradient.gate;
    up[i] = gradient.up;
    outer[i] = activation;
  }
  shared.gate.write(row, gate);
  shared.up.write(row, up);
  shared.dy.write(row, outer);
  return dot_product;
}

constexpr int kRowsAtOnce = 4;

// Lane i gets the warp's sum of `terms[i % 4]`. At first a lane hands over half of its terms.
__device__ __forceinline__ float sum_each(float (&terms)[kRowsAtOnce]) {
#pragma unroll
  for (int kept = kRowsAtOnce / 2; kept > 0; kept /= 2) {
    const bool upper = (ptx::lane() & kept) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float handed = __shfl_xor_sync(kAllLanes, upper ? terms[i] : terms[i + kept], kept);
      terms[i] = (upper ? terms[i + kept] : terms[i]) + handed;
    }
  }
#pragma unroll
  for (int distance = kRowsAtOnce; distance < kWarpThreads; distance *= 2)
    terms[0] += __shfl_xor_sync(kAllLanes, terms[0], distance);
  return terms[0];
}

// Lane i has the weight of the warp's row i, and gets that row's dot product.
__device__ __forceinline__ float differentiate_rows(const Gating& known, float own_weight, int rows,
                                                    Shared& shared) {
  float own_product = 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    float terms[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i)
      terms[i] =
          differentiate(known, __shfl_sync(kAllLanes, own_weight, first + i), first + i, shared);
    const float sum = sum_each(terms);
    if (ptx::lane() >= first) own_product = sum;
  }
  return own_product;
}

__device__ __forceinline__ void run_patch(const ActivationGradient& op, const Patch& patch,
                                          Shared& shared) {
  const int warp = own_warp();
  const Coordinate first = first_held(warp);
  const int rows = min(patch.band.rows - warp * kRowsEach, kRowsEach);
  const int32_t own_row = patch.band.row + warp * kRowsEach + ptx::lane();
  const float own_weight = ptx::lane() < rows ? op.row_weights[own_row] : 0;
  load_inputs(op, patch, first, shared);
  prefetch_for_later_block(op, patch);

  float dot_product = 0;
  op.gating.visit([&](const Gating& known) {
    dot_product = differentiate_rows(known, own_weight, rows, shared);
  });
  if (op.dot_products.present() && ptx::lane() < rows)
    *op.dot_products.at<float>(0, own_row, patch.column / kPatchSide) = dot_product;
  if (op.plain_gradient.first.present())
    HeldHalves(op.plain_gradient, patch, first).store(shared.gate.take(), shared.up.take());

  Values values = shared.dy.take();
  __syncthreads();
  // A loop, since three copies of the quantizer would not fit in the instruction cache.
#pragma unroll 1
  for (int result = 0; result < (op.preactivations.up_rows == UpRows::kNone ? 2 : 3); ++result) {
    if (result > 0) values = (result == 1 ? shared.gate : shared.up).take();
    const Fp8Copies& copies = result == 0 ? op.activations : op.gradient;
    const Patch own = patch.moved_right(result == 2 ? op.patches.columns : 0);
    if (copies.present()) PatchQuantizer<Half>(values, copies, own, shared.quantizer(), warp).run();
  }
}

struct Parameters {
  ActivationGradient op;
  PatchBlocks<> blocks;
};

__global__ void __launch_bounds__(kPatchThreads, on_hopper(2))
    activation_gradient_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ Shared shared[];
  ptx::griddepcontrol_wait();
  if (!parameters.blocks.has_patch()) return;
  run_patch(parameters.op, parameters.blocks.first(parameters.op.patches), *shared);
}

}  // namespace

void run(const ActivationGradient& op, Queue queue) {
  const Parameters parameters{op, PatchBlocks<>(op.patches)};
  launch(DeviceScope(queue), activation_gradient_kernel, parameters.blocks.shape(sizeof(Shared)),
         parameters);
}

}  // namespace ragtile::gpu
