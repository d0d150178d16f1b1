// Each patch of 128 by 128 is read into cache once, and quantized from there in both directions.
#include "cpu/chunk_quantizer.hpp"
#include "cpu/parallel.hpp"
#include "formats/table.hpp"

namespace ragtile::cpu {
namespace {

constexpr int kSide = kBlockK;
constexpr int kRowStride = kSide + 16;  // padded, or a column would lie in few cache sets

void quantize_patch(const View& values, const BlockFp8View& out, bool pow2_scales) {
  const QuantizeProblem problem{values, {.data = out.data, .scales = out.scales}, pow2_scales};
  for (int32_t row = 0; row < out.scales.rows; ++row) {
    if (out.is_128x128) {
      ChunkQuantizer<formats::Fp8_128x128, formats::Float32>(problem, {0, row, 0}).run();
    } else {
      ChunkQuantizer<formats::Fp8_1x128, formats::Float32>(problem, {0, row, 0}).run();
    }
  }
}

}  // namespace

void run(const BothWaysProblem& problem, InstructionSet set) {
  const Chunks patches{problem.x.matrices, problem.bands(), problem.patches_across(), kSide};
  parallel_for(set, patches.count(), 1, [&](auto, int64_t index) {
    const auto [matrix, k_block, column] = patches[index];
    const Patch patch{matrix, band_of(problem.groups, k_block), column};
    const View x = problem.input(patch);
    alignas(64) float buffer[kSide][kRowStride];
    visit_float(x.dtype, [&]<class Input>(Input) {
      for (int32_t row = 0; row < x.rows; ++row) {
        read_floats<Input>(x, {0, row, 0}, kSide, buffer[row]);
      }
    });
    const View values{buffer, RAGTILE_DTYPE_FLOAT32, 1, x.rows, kSide, 0, kRowStride, 1};
    quantize_patch(values, problem.straight_output(patch), problem.pow2_scales);
    quantize_patch(values.transposed(), problem.transposed_output(patch), problem.pow2_scales);
  });
}

}  // namespace ragtile::cpu
