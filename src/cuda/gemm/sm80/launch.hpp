// The portable GEMM kernels, as host code sees them. Each is compiled by a file in instances/.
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

template <class Rows, class Format>
struct Kernels {
  static void launch(const DeviceScope& scope, const GroupedGemm& problem, int sms);
  static void launch(const DeviceScope& scope, const StreamingGemm& problem, int sms);
};

}  // namespace ragtile::gpu::sm80
