#include "cuda/gemm/sm90/streaming/block_fp8.cuh"
#include "cuda/gemm/sm90/streaming/kernel.cuh"

namespace ragtile::gpu::sm90 {
namespace streaming {
namespace {

template <class Weights>
void launch_e4m3(const DeviceScope& scope, const StreamingGemm& problem, int sms) {
  choose_fp8_geometry(problem, [&]<class Geometry>(Geometry) {
    launch_operands<BlockFp8Operands<Geometry, Weights>>(scope, problem, sms);
  });
}

}  // namespace
}  // namespace streaming

template <>
void launch_streaming_fp8_gemm<formats::Fp8_128x128>(const DeviceScope& scope,
                                                     const StreamingGemm& problem, int sms) {
  streaming::launch_e4m3<streaming::E4M3Weights<formats::Fp8_128x128>>(scope, problem, sms);
}

template <>
void launch_streaming_fp8_gemm<formats::Fp8_1x128>(const DeviceScope& scope,
                                                   const StreamingGemm& problem, int sms) {
  using namespace streaming;
  is_mixed_input(problem.weights)
      ? launch_e4m3<E4M3Weights<formats::Fp8_1x128>>(scope, problem, sms)
      : launch_e4m3<PerChannelWeights>(scope, problem, sms);
}

template <>
void launch_streaming_fp8_gemm<formats::Mxfp4>(const DeviceScope& scope,
                                               const StreamingGemm& problem, int sms) {
  using namespace streaming;
  choose_short_or_regular(problem, [&]<class Geometry>(Geometry) {
    launch_operands<BlockFp8Operands<Geometry, FoldedWeights>>(scope, problem, sms);
  });
}

}  // namespace ragtile::gpu::sm90
