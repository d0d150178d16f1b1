// Defines what launch.hpp declares. CMake makes a file for each instance, which includes this.
#pragma once

#include "cuda/gemm/sm90/block_fp8/gated_epilogue.cuh"
#include "cuda/gemm/sm90/block_fp8/roles.cuh"
#include "cuda/gemm/sm90/mixed_input/roles.cuh"
#include "cuda/gemm/sm90/plain/gated_epilogue.cuh"
#include "cuda/gemm/sm90/plain/roles.cuh"
#include "cuda/gemm/sm90/streaming/bf16_rows.cuh"
#include "cuda/gemm/sm90/streaming/kernel.cuh"
#include "cuda/gemm/sm90/streaming/token_rows.cuh"

namespace ragtile::gpu::sm90 {

template <class Geometry, GemmProduct Product>
void BlockFp8Kernel<Geometry, Product>::launch(const DeviceScope& scope,
                                               const typename Product::Problem& problem, int sms) {
  GemmParameters parameters = describe_loads_and_stores(scope, problem, Geometry::kSubtileColumns);
  if constexpr (!Product::kKGrouped) parameters.channel_scales = problem.weights.channel_scales();
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    launch_roles<Fp8Roles<Geometry, Product, PlainEpilogue<Out, Geometry, Product>>>(
        scope, parameters, sms);
  });
}

template <class Geometry>
void BlockFp8LayerKernels<Geometry>::launch(const DeviceScope& scope, const GatheringGemm& problem,
                                            int sms) {
  GemmParameters parameters =
      describe_loads_and_stores(scope, problem.gemm, Geometry::kSubtileColumns);
  parameters.row_tokens = problem.row_tokens;
  using Epilogue = PlainEpilogue<formats::BFloat16, Geometry, Gathering>;
  launch_roles<Fp8Roles<Geometry, Gathering, Epilogue>>(scope, parameters, sms);
}

template <class Geometry>
void BlockFp8LayerKernels<Geometry>::launch(const DeviceScope& scope, const GatedGemm& problem,
                                            int sms) {
  const GatedParameters parameters{describe_loads<Geometry, Gated>(scope, problem), problem.output};
  launch_roles<Fp8Roles<Geometry, Gated, GatedEpilogue<Geometry>>>(scope, parameters, sms);
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const MGroupedGemm& problem, int sms) {
  visit_float(problem.out.dtype, [&]<class Out>(Out) {
    if constexpr (formats::IsPlain<Format>) {
      choose_geometry(problem.groups, problem.out.columns, sms, [&]<class Base>(Base) {
        using Geometry = PlainGeometry<Base>;
        using Product = MGroupedIn<Geometry>;
        launch_roles<PlainRoles<Geometry, Product, PlainEpilogue<Out, Geometry, Product>>>(
            scope, describe_loads_and_stores(scope, problem, Geometry::kSubtileColumns), sms);
      });
    } else {
      using Geometry = MixedInputGeometry<Rows, Format>;
      using Epilogue = PlainTransposedEpilogue<Out, MixedInputParameters>;
      const MixedInputParameters parameters{
          describe_loads(scope, problem, Geometry::kSubtileColumns, Geometry::kWeightRowBytes),
          problem.weights};
      launch_roles<MixedInputRoles<Rows, Format, MGroupedIn, Epilogue>>(scope, parameters, sms);
    }
  });
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const GatedGemm& problem, int sms) {
  if constexpr (formats::IsPlain<Format>) {
    choose_wide_or_paired(problem.gemm.groups, problem.gemm.b.rows, sms, [&]<class Base>(Base) {
      using Geometry = PlainGeometry<Base>;
      using Product = InterleavedGated<Geometry>;
      launch_roles<PlainRoles<Geometry, Product, InterleavedGatedEpilogue<Geometry>>>(
          scope, {describe_loads<Geometry, Product>(scope, problem), problem.output}, sms);
    });
  } else {
    using Roles = MixedInputRoles<Rows, Format, InterleavedGated,
                                  GatedTransposedEpilogue<GatedMixedInputParameters>>;
    const GatedMixedInputParameters parameters{
        {describe_loads<typename Roles::Geometry, typename Roles::Product>(scope, problem),
         problem.gemm.weights},
        problem.output.gating};
    launch_roles<Roles>(scope, parameters, sms);
  }
}

template <class Rows, class Format>
void Kernels<Rows, Format>::launch(const DeviceScope& scope, const StreamingGemm& problem, int sms,
                                   const StreamingGemm* shared) {
  using namespace streaming;
  if constexpr (formats::IsPlain<Format>) {
    choose_undecoded_geometry(problem, [&]<class Geometry>(Geometry) {
      launch_operands<streaming::Bf16RowOperands<Geometry, Format>>(scope, problem, sms, shared);
    });
  } else if constexpr (std::same_as<Rows, formats::BFloat16>) {
    choose_mixed_input_geometry(problem, shared != nullptr, [&]<class Geometry>(Geometry) {
      launch_operands<streaming::Bf16RowOperands<Geometry, Format>>(scope, problem, sms, shared);
    });
  } else if constexpr (std::same_as<Format, formats::Fp8_1x128>) {
    choose_undecoded_geometry(problem, [&]<class Geometry>(Geometry) {
      const auto launch_for = [&]<class Weights>() {
        launch_operands<streaming::Fp8RowOperands<Geometry, Weights>>(scope, problem, sms, shared);
      };
      if (problem.weights.format == formats::Fp8_128x128::kId) {
        launch_for.template operator()<E4M3Weights<formats::Fp8_128x128>>();
      } else if (!is_block_fp8(problem.weights)) {
        launch_for.template operator()<E4M3Weights<Format>>();
      } else {
        launch_for.template operator()<PerChannelWeights>();
      }
    });
  } else {
    choose_short_or_regular(problem, shared != nullptr, [&]<class Geometry>(Geometry) {
      if constexpr (formats::IsPerToken<Rows>) {
        launch_operands<streaming::TokenRowOperands<Geometry, Format>>(scope, problem, sms, shared);
      } else {
        launch_operands<streaming::Fp8RowOperands<Geometry, DecodedWeights<Format>>>(scope, problem,
                                                                                     sms, shared);
      }
    });
  }
}

}  // namespace ragtile::gpu::sm90
