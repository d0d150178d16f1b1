// The library's checks that Python needs before it allocates a result or starts any work.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <span>
#include <utility>

#include "api/internal.hpp"
#include "functions.hpp"
#include "tensors.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// A shape of any rank.
struct Sizes {
  std::span<const int64_t> sizes;

  friend std::ostream& operator<<(std::ostream& stream, const Sizes& shape) {
    const char* separator = "";
    stream << '[';
    for (const int64_t size : shape.sizes) stream << std::exchange(separator, ", ") << size;
    return stream << ']';
  }
};

// A double cannot overflow here, and it is exact up to well past every limit.
double product(std::span<const int64_t> sizes) {
  double result = 1;
  for (const int64_t size : sizes) result *= static_cast<double>(size);
  return result;
}

// The limits on one tensor, whose leading dimensions will become one.
void check_limits(std::string_view name, std::span<const int64_t> shape) {
  const auto within = [&](double size, int64_t limit, const char* unit) {
    require(size <= static_cast<double>(limit), name, " has shape ", Sizes{shape},
            "; the limit is ", limit, " ", unit);
  };
  const auto matrix = shape.last(std::min<size_t>(shape.size(), 2));
  const double matrices = product(shape.first(shape.size() - matrix.size()));
  const double rows = matrix.size() == 2 ? product(matrix.first(1)) : 1;
  within(std::max(matrices, rows), RAGTILE_MAX_ROWS, "rows or matrices");
  within(matrix.empty() ? 1 : product(matrix.last(1)), RAGTILE_MAX_COLUMNS, "columns");
  within(product(shape), RAGTILE_MAX_ELEMENTS, "elements");
}

void check_limits(std::string_view name, const Shape& shape) {
  check_limits(name, std::span(shape.sizes).first(shape.rank));
}

Shape checked_matrices(std::string_view name, std::span<const int64_t> sizes) {
  require(sizes.size() == 2 || sizes.size() == 3, name, " has shape ", Sizes{sizes},
          "; it must be a matrix or a stack of matrices");
  check_limits(name, sizes);
  Shape shape{static_cast<int32_t>(sizes.size()), {}};
  std::ranges::copy(sizes, shape.sizes.begin());
  return shape;
}

Shape checked_matrices(const TorchTensor& matrices, const char* name) {
  const Tensor tensor = to_tensor(matrices, name);
  return checked_matrices(name, std::span(tensor.shape).first(tensor.rank));
}

int64_t groups_of(const Shape& weights) { return weights.rank == 3 ? weights.sizes[0] : 1; }

std::vector<int64_t> checked_gemm_shape(const TorchTensor& a, const TorchTensor& b) {
  Shape out = checked_matrices(a, "a");
  const Shape weights = checked_matrices(b, "b");
  out.sizes[out.rank - 1] = weights.sizes[weights.rank - 2];
  check_gemm_sizes(out, groups_of(weights));
  return {out.sizes.begin(), out.sizes.begin() + out.rank};
}

void check_linear_sizes(int64_t m, int64_t n, int64_t k) {
  check_limits("x", Shape{2, {m, k}});
  check_limits("weight", Shape{2, {n, k}});
  check_gemm_sizes({2, {m, n}}, 1);
}

void check_weight_sizes(const std::vector<int64_t>& sizes) {
  const Shape weight = checked_matrices("weight", sizes);
  require_group_limit("weight", groups_of(weight), "groups");
  check_transposed_sizes(weight, 0);
}

void check_grouped_rows(int64_t rows, int64_t columns, int64_t groups) {
  check_limits("x", Shape{2, {rows, columns}});
  check_transposed_sizes({2, {rows, columns}}, groups);
}

// All three products of x [M, K] and a weight [G, N, K].
void check_training_sizes(int64_t m, int64_t groups, int64_t n, int64_t k) {
  check_weight_sizes({groups, n, k});
  check_grouped_rows(m, k, groups);
  check_gemm_sizes({2, {m, n}}, groups);
  check_gemm_sizes({2, {m, k}}, groups);
  check_weight_gradient_sizes({3, {groups, n, k}});
}

void check_sort_sizes(int64_t tokens, int64_t top_k, int64_t experts) {
  check_layer_sizes({2, {tokens, top_k}}, experts, 1);
}

void check_no_overlap(const char* output_name, const TorchTensor& output, const char* input_name,
                      const TorchTensor& input) {
  const Tensor written = to_tensor(output, output_name);
  const Tensor read = to_tensor(input, input_name);
  const Argument other(read, input_name);
  Argument(written, output_name).require_apart_from({&other});
}

}  // namespace

void define_limits(nb::module_& module) {
  module.def(
      "check_limits",
      [](std::string_view name, const std::vector<int64_t>& shape) { check_limits(name, shape); },
      "name"_a, "shape"_a);
  module.def("checked_gemm_shape", checked_gemm_shape, "a"_a, "b"_a);
  module.def("check_linear_sizes", check_linear_sizes, "m"_a, "n"_a, "k"_a);
  module.def("check_weight_sizes", check_weight_sizes, "shape"_a);
  module.def("check_grouped_rows", check_grouped_rows, "rows"_a, "columns"_a, "groups"_a);
  module.def("check_training_sizes", check_training_sizes, "m"_a, "groups"_a, "n"_a, "k"_a);
  module.def("check_sort_sizes", check_sort_sizes, "tokens"_a, "top_k"_a, "experts"_a);
  module.def("check_no_overlap", check_no_overlap, "output_name"_a, "output"_a, "input_name"_a,
             "input"_a);
}

}  // namespace ragtile::binding
