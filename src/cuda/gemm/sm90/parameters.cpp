#include "cuda/gemm/sm90/parameters.hpp"

#include <array>

#include "cuda/runtime/context.hpp"

namespace ragtile::gpu::sm90 {

namespace {

struct Axis {
  int32_t size;
  int64_t stride;  // in elements
  int32_t box;
};

// The axes are those outside a row, from the innermost.
template <size_t kAxes>
CUtensorMap encode(const View& view, int row_bytes, const std::array<Axis, kAxes>& axes) {
  const int element_bytes = size_of(view.dtype);
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  std::array<cuuint64_t, kAxes + 1> sizes{static_cast<cuuint64_t>(view.columns)};
  std::array<cuuint32_t, kAxes + 1> box{static_cast<cuuint32_t>(row_bytes / element_bytes)};
  std::array<cuuint64_t, kAxes> strides{};
  for (size_t i = 0; i < kAxes; ++i) {
    sizes[i + 1] = axes[i].size;
    box[i + 1] = axes[i].box;
    // 0 is the stride of an axis with one element.
    strides[i] = axes[i].stride == 0 ? kRowAlignment : axes[i].stride * element_bytes;
  }
  constexpr std::array kDense = {1U, 1U, 1U, 1U};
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

CUtensorMap describe(const View& view, int box_rows, int row_bytes) {
  return encode(view, row_bytes,
                std::array{Axis{view.rows, view.row_stride, box_rows},
                           Axis{view.matrices, view.matrix_stride, 1}});
}

CUtensorMap describe_interleaved(const View& view, Interleaving interleaving, int box_rows,
                                 int row_bytes) {
  const int32_t runs = interleaving.runs();
  return encode(view, row_bytes,
                std::array{Axis{runs, interleaving.first_up_row * view.row_stride, runs},
                           Axis{view.rows / runs, view.row_stride, box_rows / runs},
                           Axis{view.matrices, view.matrix_stride, 1}});
}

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
