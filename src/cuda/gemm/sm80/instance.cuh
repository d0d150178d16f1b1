// Defines what launch.hpp declares. CMake makes a file for each instance, which includes this.
#pragma once

#include "cuda/gemm/sm80/grouped_kernel.cuh"
#include "cuda/gemm/sm80/launch.hpp"
#include "cuda/gemm/sm80/streaming_kernel.cuh"

namespace ragtile::gpu::sm80 {

template <class Geometry>
void WgradKernel<Geometry>::launch(const DeviceScope& scope, const KGroupedGemm& problem, int sms) {
  const QuantizedView x{RAGTILE_FORMAT_FP8_128X128, problem.b.columns, problem.b, problem.b_scales};
  using Pair = FamilyFor<Geometry, formats::Fp8_1x128, formats::Fp8_1x128>;
  launch_grouped<Pair, KGrouped>(scope, {{problem.a, problem.a_scales, x}, problem}, sms);
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const GroupedGemm& problem, int sms) {
  const MGroupedGemm& gemm = problem.gemm;
  const auto [out_scales, gating, preactivations] = problem.gated.value_or(GatedOutput{});
  const GroupedParameters parameters{{gemm.a, gemm.a_scales, gemm.weights, problem.interleaving},
                                     gemm,
                                     problem.row_tokens,
                                     nullptr,
                                     problem.gated.has_value(),
                                     gating,
                                     out_scales,
                                     preactivations};
  choose_grouped_geometry<Rows>(gemm.groups, gemm.b.rows, sms, [&]<class Geometry>(Geometry) {
    launch_grouped<FamilyFor<Geometry, Rows, Format>, MGrouped>(scope, parameters, sms);
  });
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const StreamingGemm& problem,
                                   int sms) {
  const StreamingParameters parameters{
      problem, {problem.a, problem.a_scales, problem.weights, problem.interleaving}};
  choose_streaming_geometry<Rows>(problem, [&]<class Geometry>(Geometry) {
    using Pair = FamilyFor<Geometry, Rows, Format>;
    constexpr int kBytes = sizeof(StreamingStorage<Pair>);
    static_assert(kBytes <= kPortableSharedBytes);
    const auto kernel = streaming_gemm_kernel<Pair>;
    const auto blocks = static_cast<uint32_t>(
        min<int64_t>(streaming::most_tiles<Geometry>(problem),
                     resident_blocks<Geometry>(scope, kernel, kBytes, sms, problem.max_sms)));
    gpu::launch(scope, kernel, {dim3(blocks), kBlockThreads<Geometry>, kBytes}, parameters);
  });
}

}  // namespace ragtile::gpu::sm80
