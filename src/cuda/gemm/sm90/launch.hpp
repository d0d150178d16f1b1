// Hopper's GEMM kernels, as host code sees them. Each is compiled by a file in instances/.
#pragma once

#include "ops/moe/plan.hpp"
#include "schedule/products.hpp"
#include "schedule/sm90.hpp"
#include "schedule/sm90_streaming.hpp"

namespace ragtile::gpu {
class DeviceScope;
}

namespace ragtile::gpu::sm90 {

template <class Geometry, GemmProduct Product>
void launch_fp8_gemm(const DeviceScope& scope, const typename Product::Problem& problem, int sms);

template <class Geometry>
void launch_gathering_gemm(const DeviceScope& scope, const GatheringGemm& problem, int sms);

template <class Geometry>
void launch_gated_gemm(const DeviceScope& scope, const GatedGemm& problem, int sms);

template <class Rows, class Format>
void launch_mixed_input_gemm(const DeviceScope& scope, const MGroupedGemm& problem, int sms);

template <class Rows, class Format>
void launch_gated_mixed_input_gemm(const DeviceScope& scope, const GatedGemm& problem, int sms);

template <class Format>
void launch_streaming_fp8_gemm(const DeviceScope& scope, const StreamingGemm& problem, int sms);

template <class Format>
void launch_streaming_mixed_input_gemm(const DeviceScope& scope, const StreamingGemm& problem,
                                       int sms);

}  // namespace ragtile::gpu::sm90
