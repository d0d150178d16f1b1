#include "cuda/gemm/sm90/streaming/block_fp8.cuh"
#include "cuda/gemm/sm90/streaming/kernel.cuh"

namespace ragtile::gpu::sm90 {

void launch_streaming_fp8_gemm(const DeviceScope& scope, const StreamingGemm& problem, int sms) {
  streaming::choose_fp8_geometry(problem, [&]<class Geometry>(Geometry) {
    streaming::launch_operands<streaming::BlockFp8Operands<Geometry>>(scope, problem, sms);
  });
}

}  // namespace ragtile::gpu::sm90
