// Checks on single arguments. Each failure names the argument, its value and the rule.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <string_view>

#include "core/error.hpp"
#include "formats/quantized_view.hpp"

namespace ragtile {

struct Shape {
  int32_t rank;
  std::array<int64_t, RAGTILE_MAX_RANK> sizes;

  // The last `rank` of the three sizes.
  static Shape of(int32_t rank, int64_t matrices, int64_t rows, int64_t columns);
  bool operator==(const Shape&) const = default;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

struct Axis {
  const char* name;
  std::optional<int64_t> size;  // none allows any
};

void require_axes(std::string_view name, const Shape& shape, std::initializer_list<Axis> axes);

// A tensor that can be addressed safely, with the name that the caller knows it by.
class Argument {
 public:
  Argument(const ragtile_tensor& tensor, std::string_view name, std::string_view member = "");

  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] int32_t rank() const { return tensor_.rank; }
  [[nodiscard]] Shape shape() const;
  // A stack [G, capacity, columns] as the one matrix [G * capacity, columns].
  [[nodiscard]] View as_one_matrix() const;

  void require_rank(int32_t least, int32_t most, std::string_view axes) const;
  void require_shape(const Shape& expected, std::string_view reason) const;
  void require_axes(std::initializer_list<Axis> axes) const {
    ragtile::require_axes(name_, shape(), axes);
  }
  void require_dtype(std::initializer_list<ragtile_dtype> allowed) const;
  void require_float() const;
  void require_contiguous_matrices() const;
  void require_contiguous() const;
  // The rule is TMA's. The CPU enforces it too, so that a call that works there works on a GPU.
  void require_aligned_rows() const;
  void require_same_device(const Argument& other) const;
  // For an output: no two elements share an address, and none lies among those of `inputs`.
  void require_writable(std::initializer_list<const Argument*> inputs) const;
  // For an output: it shares no byte with `others`, though it may interleave with them.
  void require_apart_from(std::initializer_list<const Argument*> others) const;

  friend std::ostream& operator<<(std::ostream& stream, const Argument& argument) {
    return stream << argument.name_ << argument.member_;
  }

 private:
  const ragtile_tensor& tensor_;
  std::string_view name_;
  std::string_view member_;
  View view_;
};

// A quantized tensor whose parts fit one another and its format.
struct QuantizedArgument {
  QuantizedArgument(const ragtile_quantized& quantized, std::string_view name,
                    bool may_be_plain = false);

  // The weights of a product.
  static QuantizedArgument weights(const ragtile_quantized& quantized, std::string_view name) {
    return {quantized, name, true};
  }

  [[nodiscard]] Shape shape() const;

  std::string_view name;
  Argument data;
  Argument scales;
  Argument global_scale;
  Argument zero_points;
  QuantizedView view;
};

int32_t checked_max_sms(int32_t max_sms);

// Whether a GEMM can read this view where it lies.
bool has_gemm_layout(const View& view);

}  // namespace ragtile
