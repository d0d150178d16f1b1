// What this build is, and what it can do on a device.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/internal.hpp"
#include "functions.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// The name, and then the fields of ragtile._tensor.formats.Format.
using FormatRow = std::tuple<const char*, int, int, int, TorchDtype, TorchDtype, bool, bool, bool>;

std::vector<FormatRow> format_rows() {
  std::vector<FormatRow> rows;
  rows.reserve(formats::kFormatTable.size());
  for (const formats::FormatInfo& format : formats::kFormatTable) {
    rows.emplace_back(format.name, format.block_rows, format.block_columns,
                      format.elements_per_byte, to_torch_dtype(format.data_dtype),
                      to_torch_dtype(format.scale_dtype), format.has_global_scale,
                      format.has_zero_points, format.has_search);
  }
  return rows;
}

std::vector<std::pair<const char*, const char*>> gemm_pairs() {
  std::vector<std::pair<const char*, const char*>> pairs;
  pairs.reserve(kGemmPairs.size());
  for (const auto [a, b] : kGemmPairs) pairs.emplace_back(formats::name_of(a), formats::name_of(b));
  return pairs;
}

// A GPU that can multiply one pair of formats can run every kernel.
std::optional<std::string> why_unusable(int32_t gpu) {
  const auto [a, b] = kGemmPairs.front();
  if (supports({RAGTILE_DEVICE_CUDA, gpu}, a, b)) return std::nullopt;
  return ragtile_last_error();
}

// No `gpu` means the CPU.
std::string_view gemm_kernels(std::optional<int32_t> gpu) {
  return internal::gemm_kernels({gpu ? RAGTILE_DEVICE_CUDA : RAGTILE_DEVICE_CPU, gpu.value_or(0)});
}

}  // namespace

void define_tables(nb::module_& module) {
  module.def("version", ragtile_version);
  module.def("cpu_instruction_set", ragtile_cpu_instruction_set);
  module.def("cuda_architectures", ragtile_cuda_architectures);
  module.def("formats", format_rows);
  module.def("gemm_pairs", gemm_pairs);
  module.def("why_unusable", why_unusable, "gpu"_a);
  module.def("gemm_kernels", gemm_kernels, "gpu"_a.none());
  module.attr("MAX_RANK") = RAGTILE_MAX_RANK;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
  module.attr("GROUP_ALIGNMENT") = kGroupAlignment;
  module.attr("BLOCK_K") = kBlockK;
  module.attr("SWIZZLE_ROWS") = formats::Swizzle::kTileRows;
  module.attr("SWIZZLE_COLUMNS") = formats::Swizzle::kTileColumns;
}

}  // namespace ragtile::binding
