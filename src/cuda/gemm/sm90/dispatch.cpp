// From a problem to its kernel on Hopper.
#include "cuda/gemm/dispatch.hpp"

#include "cuda/gemm/sm90/launch.hpp"
#include "ops/dense/norm.hpp"
#include "schedule/sm90_single_wave.hpp"

namespace ragtile::gpu::sm90 {
namespace {

void run_grouped_kernel(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (!is_block_fp8(problem.weights))
    return launch_for_pair<Kernels>(problem.formats(), scope, problem, sms);
  choose_geometry(problem.groups, problem.out.columns, sms, [&]<class Geometry>(Geometry) {
    BlockFp8Kernel<Geometry, MGrouped>::launch(scope, problem, sms);
  });
}

// Some columns of a dense product in block FP8 or BF16. They start with a block of scales.
MGroupedGemm with_columns(MGroupedGemm gemm, int32_t first, int32_t count) {
  const auto keep_rows = [&](View& view, int32_t rows_each) {
    if (view.present())
      view = view.window(0, first / rows_each, 0, ceil_div(count, rows_each), view.columns);
  };
  constexpr int kBlockRows = formats::Fp8_128x128::kBlockRows;
  keep_rows(gemm.b, 1);
  keep_rows(gemm.b_scales, gemm.weights.format == formats::Fp8_128x128::kId ? kBlockRows : 1);
  gemm.weights.data = gemm.b;
  gemm.weights.scales = gemm.b_scales;
  if (gemm.bias.present()) gemm.bias = gemm.bias.window(0, 0, first, 1, count);
  gemm.out = gemm.out.window(0, 0, first, gemm.out.rows, count);
  return gemm;
}

// Takes the columns of the grouped kernel's last wave, where that pays, and returns the others.
MGroupedGemm run_leftover(const DeviceScope& scope, const MGroupedGemm& gemm, int sms) {
  const View& out = gemm.out;
  if (!is_undecoded(gemm.weights) || !has_whole_vectors(out)) return gemm;
  const auto first = single_wave::first_leftover_column(
      out.rows, out.columns, ceil_div(gemm.b.columns, kSharedRowBytes), sms);
  if (!first ||
      !try_single_wave_kernel(scope, with_columns(gemm, *first, out.columns - *first), sms))
    return gemm;
  return with_columns(gemm, 0, *first);
}

}  // namespace

void run(const DeviceScope& scope, const StreamingGemm& problem, int sms,
         const StreamingGemm* shared) {
  launch_for_pair<Kernels>(problem.formats(), scope, problem, sms, shared);
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (problem.groups.kind != Groups::Kind::kWhole || problem.b.empty())
    return run_grouped_kernel(scope, problem, sms);
  if (try_split_kernel(scope, problem, {}) || try_single_wave_kernel(scope, problem, sms)) return;
  const StreamingGemm dense = StreamingGemm::dense(problem);
  if (streaming::pays_for(dense, sms)) return run(scope, dense, sms);
  run_grouped_kernel(scope, run_leftover(scope, problem, sms), sms);
}

void run(const DeviceScope& scope, const KGroupedGemm& problem, int sms) {
  choose_wide_or_paired(KGrouped::output_rows(problem), problem.out.columns, sms,
                        [&]<class Geometry>(Geometry) {
                          BlockFp8Kernel<Geometry, KGrouped>::launch(scope, problem, sms);
                        });
}

void run(const DeviceScope& scope, const GatheringGemm& problem, int sms) {
  choose_wide_or_paired(problem.gemm.groups, problem.gemm.out.columns, sms,
                        [&]<class Geometry>(Geometry) {
                          BlockFp8LayerKernels<Geometry>::launch(scope, problem, sms);
                        });
}

void run(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  const MGroupedGemm& gemm = problem.gemm;
  if (!is_block_fp8(gemm.weights))
    return launch_for_pair<Kernels>(gemm.formats(), scope, problem, sms);
  choose_wide_or_paired(gemm.groups, gemm.b.rows, sms, [&]<class Geometry>(Geometry) {
    BlockFp8LayerKernels<Geometry>::launch(scope, problem, sms);
  });
}

}  // namespace ragtile::gpu::sm90
