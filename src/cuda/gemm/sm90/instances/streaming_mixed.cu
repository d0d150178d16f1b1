#include "cuda/gemm/sm90/streaming/kernel.cuh"
#include "cuda/gemm/sm90/streaming/mixed_input.cuh"

namespace ragtile::gpu::sm90 {

template <class Format>
void launch_streaming_mixed_input_gemm(const DeviceScope& scope, const StreamingGemm& problem,
                                       int sms) {
  streaming::choose_mixed_input_geometry(problem, [&]<class Geometry>(Geometry) {
    streaming::launch_operands<streaming::MixedInputOperands<Geometry, Format>>(scope, problem,
                                                                                sms);
  });
}

template void launch_streaming_mixed_input_gemm<formats::Mxfp8>(const DeviceScope&,
                                                                const StreamingGemm&, int);
template void launch_streaming_mixed_input_gemm<formats::Mxfp4>(const DeviceScope&,
                                                                const StreamingGemm&, int);
template void launch_streaming_mixed_input_gemm<formats::Nvfp4>(const DeviceScope&,
                                                                const StreamingGemm&, int);

}  // namespace ragtile::gpu::sm90
