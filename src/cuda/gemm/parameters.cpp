#include "cuda/gemm/parameters.hpp"

#include <array>

#include "cuda/runtime/context.hpp"
#include "plan/kernel_choice.hpp"

namespace ragtile::gpu {
namespace {

// Boxes are `box_rows` by `row_bytes`, which is 128 or 64. Reads past an edge give zeros, and
// writes there are dropped, which is all that partial blocks of N and K need.
CUtensorMap describe(const plan::View& view, int box_rows, int row_bytes = plan::kSharedRowBytes) {
  const int element_bytes = plan::size_of(view.dtype);
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const auto bytes = [&](int64_t stride) {  // 0 is the stride of an axis with one element
    return static_cast<cuuint64_t>(stride == 0 ? plan::kAlignment : stride * element_bytes);
  };
  const auto sizes = std::to_array<cuuint64_t>({static_cast<cuuint64_t>(view.columns),
                                                static_cast<cuuint64_t>(view.rows),
                                                static_cast<cuuint64_t>(view.matrices)});
  const std::array strides = {bytes(view.row_stride), bytes(view.matrix_stride)};
  const std::array box = {static_cast<cuuint32_t>(row_bytes / element_bytes),
                          static_cast<cuuint32_t>(box_rows), 1U};
  constexpr std::array kDense = {1U, 1U, 1U};
  const CUtensorMapSwizzle swizzle =
      row_bytes == plan::kSharedRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;

  CUtensorMap map;
  check(driver().encode_tensor_map(
            &map, type, sizes.size(), view.data, sizes.data(), strides.data(), box.data(),
            kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to the copy engine");
  return map;
}

template <class Pool>
void describe_pool(const plan::View& view, CUtensorMap (&pool)[Pool::kSize]) {
  for (int entry = 0; entry < Pool::kSize; ++entry)
    pool[entry] = describe(view, Pool::height(entry));
}

}  // namespace

GemmParameters describe_loads(const DeviceScope& scope, const plan::GemmProblem& problem,
                              int panel_columns, int weight_row_bytes) {
  GemmParameters parameters{};
  parameters.problem = problem;
  parameters.ticket_counter = scope.context().counters.for_stream(scope.stream());
  if (!problem.b.empty()) {  // with K = 0 or G = 0 nothing is loaded
    describe_pool<plan::LoadPool>(problem.a, parameters.row_pool);
    parameters.weights = describe(problem.b, panel_columns, weight_row_bytes);
  }
  return parameters;
}

GemmParameters make_parameters(const DeviceScope& scope, const plan::GemmProblem& problem,
                               int panel_columns) {
  GemmParameters parameters = describe_loads(scope, problem, panel_columns, plan::kSharedRowBytes);
  parameters.has_store_pool = plan::can_store_by_pool(problem.out, panel_columns);
  if (parameters.has_store_pool) describe_pool<plan::StorePool>(problem.out, parameters.store_pool);
  parameters.loads_previous_sums = parameters.has_store_pool && problem.accumulate;
  if (parameters.loads_previous_sums)
    parameters.previous_sums = describe(problem.out, plan::kTileRows);
  return parameters;
}

}  // namespace ragtile::gpu
