// From a problem to its kernel on Hopper.
#include "cuda/gemm/dispatch.hpp"

#include "cuda/gemm/sm90/launch.hpp"
#include "ops/dense/norm.hpp"

namespace ragtile::gpu::sm90 {

void run(const DeviceScope& scope, const StreamingGemm& problem, int sms,
         const StreamingGemm* shared) {
  launch_for_pair<Kernels>(problem.formats(), scope, problem, sms, shared);
}

void run(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  if (try_split_kernel(scope, problem, {})) return;
  if (problem.groups.kind == Groups::Kind::kWhole && !problem.b.empty()) {
    const StreamingGemm dense = StreamingGemm::dense(problem);
    if (streaming::pays_for(dense, sms)) return run(scope, dense, sms);
  }
  if (!is_block_fp8(problem.weights))
    return launch_for_pair<Kernels>(problem.formats(), scope, problem, sms);
  choose_geometry(problem.groups, problem.out.columns, sms, [&]<class Geometry>(Geometry) {
    BlockFp8Kernel<Geometry, MGrouped>::launch(scope, problem, sms);
  });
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
