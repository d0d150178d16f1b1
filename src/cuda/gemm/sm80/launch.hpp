// The portable GEMM kernels, as host code sees them. instance.cuh defines them.
#pragma once

#include <optional>

#include "cuda/gemm/dispatch.hpp"

namespace ragtile::gpu::sm80 {

// A plain, a gathering or a gated product. The members are those of GatedGemm.
struct GroupedGemm {
  MGroupedGemm gemm;
  const int32_t* row_tokens = nullptr;
  Interleaving interleaving = {};
  std::optional<GatedOutput> gated = std::nullopt;
};

template <class Geometry>
struct WgradKernel {
  static void launch(const DeviceScope& scope, const KGroupedGemm& problem, int sms);
};

// For one row of the table of formats.
template <class Rows, class Format>
struct Kernels {
  static void launch(const DeviceScope& scope, const GroupedGemm& problem, int sms);
  static void launch(const DeviceScope& scope, const StreamingGemm& problem, int sms);
};

}  // namespace ragtile::gpu::sm80
