#include "cuda/gemm/sm90/parameters.hpp"

#include <array>

#include "cuda/runtime/context.hpp"

namespace ragtile::gpu::sm90 {
namespace {

// Boxes are `box_rows` by `row_bytes`, which is 128 or 64. Reads past an edge give zeros, and
// writes there are dropped, which is all that partial blocks of N and K need.
CUtensorMap describe(const View& view, int box_rows, int row_bytes = kSharedRowBytes) {
  const int element_bytes = size_of(view.dtype);
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const auto bytes = [&](int64_t stride) {  // 0 is the stride of an axis with one element
    return static_cast<cuuint64_t>(stride == 0 ? kRowAlignment : stride * element_bytes);
  };
  const auto sizes = std::to_array<cuuint64_t>({static_cast<cuuint64_t>(view.columns),
                                                static_cast<cuuint64_t>(view.rows),
                                                static_cast<cuuint64_t>(view.matrices)});
  const std::array strides = {bytes(view.row_stride), bytes(view.matrix_stride)};
  const std::array box = {static_cast<cuuint32_t>(row_bytes / element_bytes),
                          static_cast<cuuint32_t>(box_rows), 1U};
  constexpr std::array kDense = {1U, 1U, 1U};
  const CUtensorMapSwizzle swizzle =
      row_bytes == kSharedRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;

  CUtensorMap map;
  check(driver().encode_tensor_map(
            &map, type, sizes.size(), view.data, sizes.data(), strides.data(), box.data(),
            kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "make a TMA descriptor");
  return map;
}

template <class Pool>
void describe_pool(const View& view, CUtensorMap (&pool)[Pool::kSize]) {
  for (int entry = 0; entry < Pool::kSize; ++entry)
    pool[entry] = describe(view, Pool::height(entry));
}

}  // namespace

GemmParameters describe_loads(const DeviceScope& scope, const GemmProblem& problem,
                              int subtile_columns, int weight_row_bytes) {
  GemmParameters parameters{};
  parameters.problem = problem;
  parameters.work_counter = scope.context().counters.for_launch(scope.stream());
  if (!problem.b.empty()) {  // with K = 0 or G = 0 nothing is loaded
    describe_pool<LoadPool>(problem.a, parameters.a_pool);
    parameters.b = describe(problem.b, subtile_columns, weight_row_bytes);
  }
  return parameters;
}

GemmParameters describe_loads_and_stores(const DeviceScope& scope, const GemmProblem& problem,
                                         int subtile_columns) {
  GemmParameters parameters = describe_loads(scope, problem, subtile_columns, kSharedRowBytes);
  parameters.has_tma_store = can_store_by_tma(problem.out, subtile_columns);
  if (parameters.has_tma_store) describe_pool<StorePool>(problem.out, parameters.store_pool);
  parameters.loads_previous_output = parameters.has_tma_store && problem.accumulate;
  if (parameters.loads_previous_output)
    parameters.previous_output = describe(problem.out, kTileRows);
  return parameters;
}

}  // namespace ragtile::gpu::sm90
