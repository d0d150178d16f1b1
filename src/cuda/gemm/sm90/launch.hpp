// Hopper's GEMM kernels, as host code sees them. instance.cuh defines them.
#pragma once

#include "ops/moe/plan.hpp"
#include "schedule/products.hpp"
#include "schedule/sm90.hpp"
#include "schedule/sm90_streaming.hpp"

namespace ragtile::gpu {
class DeviceScope;
}

namespace ragtile::gpu::sm90 {

// For block FP8 weights, and for FP8 weights with a scale for each channel.
template <class Geometry, GemmProduct Product>
struct BlockFp8Kernel {
  static void launch(const DeviceScope& scope, const typename Product::Problem& problem, int sms);
};

template <class Geometry>
struct BlockFp8LayerKernels {
  static void launch(const DeviceScope& scope, const GatheringGemm& problem, int sms);
  static void launch(const DeviceScope& scope, const GatedGemm& problem, int sms);
};

// The mixed-input kernels and the streaming kernel, for one row of the table of formats.
template <class Rows, class Format>
struct Kernels {
  static void launch(const DeviceScope& scope, const MGroupedGemm& problem, int sms);
  static void launch(const DeviceScope& scope, const GatedGemm& problem, int sms);
  static void launch(const DeviceScope& scope, const StreamingGemm& problem, int sms,
                     const StreamingGemm* shared);
};

}  // namespace ragtile::gpu::sm90
