#include "ops/arguments.hpp"

#include <algorithm>
#include <span>

#include "core/overlap.hpp"
#include "formats/table.hpp"

namespace ragtile {
namespace {

constexpr std::array kDtypeNames = {"absent",  "bfloat16",      "float16",
                                    "float32", "float8_e4m3fn", "float8_e8m0fnu",
                                    "uint8",   "int32",         "int64"};

std::ostream& operator<<(std::ostream& stream, ragtile_device device) {
  return device.type == RAGTILE_DEVICE_CPU ? stream << "cpu" : stream << "cuda:" << device.index;
}

constexpr const char* kOverlapRule = " in memory; an output needs memory of its own";

// No memory is this large, and below it no product of a size and a stride overflows.
constexpr int64_t kMaxSpan = int64_t{1} << 56;

View view_of(const ragtile_tensor& tensor, const Argument& name) {
  require(static_cast<size_t>(tensor.dtype) < kDtypeNames.size(), name, " has dtype ",
          static_cast<int>(tensor.dtype), "; it must be a RAGTILE_DTYPE value");
  require(tensor.rank >= 0 && tensor.rank <= RAGTILE_MAX_RANK, name, " has rank ", tensor.rank,
          "; the limit is ", RAGTILE_MAX_RANK);
  require(tensor.device.type == RAGTILE_DEVICE_CPU || tensor.device.type == RAGTILE_DEVICE_CUDA,
          name, " has device type ", static_cast<int>(tensor.device.type),
          "; it must be a RAGTILE_DEVICE value");

  std::array<int32_t, 3> sizes = {1, 1, 1};
  std::array<int64_t, 3> strides = {0, 0, 1};
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    const int64_t size = tensor.shape[axis];
    const int64_t limit = axis == tensor.rank - 1 ? RAGTILE_MAX_COLUMNS : RAGTILE_MAX_ROWS;
    require(size >= 0 && size <= limit, name, " has size ", size, " in dimension ", axis,
            "; the limit is ", limit);
    const int32_t place = 3 - tensor.rank + axis;
    sizes[place] = static_cast<int32_t>(size);
    if (size <= 1) continue;
    strides[place] = tensor.strides[axis];
    require(strides[place] >= 0 && strides[place] <= kMaxSpan / size, name, " has stride ",
            strides[place], " in dimension ", axis, "; it must be from 0 to ", kMaxSpan / size);
  }

  const View view{tensor.data, tensor.dtype, sizes[0],   sizes[1],
                  sizes[2],    strides[0],   strides[1], strides[2]};
  require(view.empty() || int64_t{view.matrices} * view.rows <= RAGTILE_MAX_ELEMENTS / view.columns,
          name, " has shape ", Shape::of(tensor.rank, view.matrices, view.rows, view.columns),
          "; the limit is ", RAGTILE_MAX_ELEMENTS, " elements");
  require(view.empty() || view.data != nullptr, name, " has elements but its data is null");
  require(reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) == 0, name, " is at ",
          view.data, "; its address must be a multiple of its element size");
  return view;
}

void check_data(const QuantizedArgument& argument, const formats::FormatInfo& format,
                int64_t stated_columns, QuantizedView& view) {
  const int per_byte = format.elements_per_byte;
  argument.data.require_dtype({format.data_dtype});
  const int64_t bytes = view.data.columns;
  const int64_t columns = stated_columns == 0 ? bytes * per_byte : stated_columns;
  require(columns >= 0 && ceil_div(columns, per_byte) == bytes, argument.name, ".columns is ",
          columns, ", which does not fit the ", bytes, " bytes in a row of ", argument.data);
  require(columns <= RAGTILE_MAX_COLUMNS, argument.name, " has ", columns,
          " columns; the limit is ", RAGTILE_MAX_COLUMNS);
  require(per_byte == 2 || !view.high_first, argument.name, ".nibble_order is high_first, but ",
          format.name, " has no nibbles");
  view.columns = static_cast<int32_t>(columns);
}

void check_scales(const QuantizedArgument& argument, const formats::FormatInfo& format,
                  const QuantizedView& view) {
  format.has_zero_points ? argument.scales.require_float()
                         : argument.scales.require_dtype({format.scale_dtype});
  argument.scales.require_same_device(argument.data);
  int64_t rows = ceil_div(view.data.rows, format.block_rows);
  int64_t columns = ceil_div(view.columns, format.block_columns);
  if (view.swizzled) {
    require(size_of(format.scale_dtype) == 1, argument.name, ".scale_layout is swizzled, but ",
            format.name, " has only row-major scales");
    rows = round_up(rows, formats::Swizzle::kTileRows);
    columns = round_up(columns, formats::Swizzle::kTileColumns);
    argument.scales.require_contiguous_matrices();
  }
  argument.scales.require_shape(
      Shape::of(argument.data.rank(), view.data.matrices, rows, columns),
      view.swizzled ? "one scale for each block, in whole tiles" : "one scale for each block");
}

void check_global_scale(const QuantizedArgument& argument, const formats::FormatInfo& format,
                        QuantizedView& view) {
  const Argument& scale = argument.global_scale;
  if (!format.has_global_scale) {
    require(!scale.view().present(), scale, " is given, but ", format.name, " has none");
    return;
  }
  scale.require_dtype({RAGTILE_DTYPE_FLOAT32});
  scale.require_same_device(argument.data);
  if (scale.rank() > 1) {
    const View& each = scale.view();
    scale.require_shape(Shape::of(argument.data.rank(), view.data.matrices, view.data.rows, 1),
                        "one value for each row, unless it is [] or [G]");
    view.global_scale = {each.data,       each.dtype,        1, each.rows, each.matrices, 0,
                         each.row_stride, each.matrix_stride};
  } else if (scale.view().columns == 1) {
    view.global_scale.column_stride = 0;
  } else {
    scale.require_shape({1, {view.data.matrices}}, "one value for each matrix, or a single one");
  }
}

void check_zero_points(const QuantizedArgument& argument, const formats::FormatInfo& format) {
  const Argument& zero_points = argument.zero_points;
  if (!zero_points.view().present()) return;
  require(format.has_zero_points, zero_points, " is given, but ", format.name, " has none");
  zero_points.require_dtype({RAGTILE_DTYPE_UINT8});
  zero_points.require_same_device(argument.data);
  zero_points.require_shape(argument.scales.shape(), "one for each scale");
}

void check_plain(const QuantizedArgument& argument, int64_t stated_columns, QuantizedView& view) {
  argument.data.require_dtype({RAGTILE_DTYPE_BFLOAT16});
  for (const Argument* part : {&argument.scales, &argument.global_scale, &argument.zero_points})
    require(!part->view().present(), *part, " is given, but plain weights have none");
  const View& data = argument.data.view();
  require(stated_columns == 0 || stated_columns == data.columns, argument.name, ".columns is ",
          stated_columns, ", but ", argument.data, " has ", data.columns);
  require(data.columns <= RAGTILE_MAX_COLUMNS / 2, argument.name, " has ", data.columns,
          " columns; the limit for plain weights is ", RAGTILE_MAX_COLUMNS / 2);
  view = QuantizedView::plain(data);
}

}  // namespace

Shape Shape::of(int32_t rank, int64_t matrices, int64_t rows, int64_t columns) {
  const std::array all = {matrices, rows, columns};
  Shape shape{rank, {}};
  std::copy(all.end() - rank, all.end(), shape.sizes.begin());
  return shape;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int32_t axis = 0; axis < shape.rank; ++axis) {
    stream << (axis == 0 ? "" : ", ") << shape.sizes[axis];
  }
  return stream << ']';
}

void require_axes(std::string_view name, const Shape& shape, std::initializer_list<Axis> axes) {
  const auto fits = [](const Axis& axis, int64_t size) { return axis.size.value_or(size) == size; };
  if (std::ranges::equal(axes, std::span(shape.sizes).first(shape.rank), fits)) return;
  std::string wanted;
  for (const Axis& axis : axes) {
    wanted.append(wanted.empty() ? "" : ", ").append(axis.name);
    if (axis.size) wanted.append(" = ").append(std::to_string(*axis.size));
  }
  fail(RAGTILE_INVALID_VALUE, name, " has shape ", shape, "; it must be [", wanted, "]");
}

Argument::Argument(const ragtile_tensor& tensor, std::string_view name, std::string_view member)
    : tensor_(tensor), name_(name), member_(member) {
  if (tensor.dtype != RAGTILE_DTYPE_NONE) view_ = view_of(tensor, *this);
}

Shape Argument::shape() const {
  return Shape::of(rank(), view_.matrices, view_.rows, view_.columns);
}

View Argument::as_one_matrix() const {
  if (const std::optional<View> merged = view_.as_one_matrix()) return *merged;
  fail(RAGTILE_INVALID_LAYOUT, *this, " has its groups ", view_.matrix_stride,
       " elements apart; they must be ", view_.rows * view_.row_stride,
       " apart, so that all rows are evenly spaced");
}

void Argument::require_rank(int32_t least, int32_t most, std::string_view axes) const {
  require(view_.present(), *this, " is absent; it must be ", axes);
  require(rank() >= least && rank() <= most, *this, " has shape ", shape(), "; it must be ", axes);
}

void Argument::require_shape(const Shape& expected, std::string_view reason) const {
  require(shape() == expected, *this, " has shape ", shape(), "; it must be ", expected, ": ",
          reason);
}

void Argument::require_dtype(std::initializer_list<ragtile_dtype> allowed) const {
  if (std::ranges::find(allowed, view_.dtype) != allowed.end()) return;
  std::string names;
  for (const ragtile_dtype dtype : allowed) {
    names.append(names.empty() ? "" : " or ").append(kDtypeNames[dtype]);
  }
  fail(RAGTILE_INVALID_DTYPE, *this, " is ", kDtypeNames[view_.dtype], "; it must be ", names);
}

void Argument::require_float() const {
  require_dtype({RAGTILE_DTYPE_BFLOAT16, RAGTILE_DTYPE_FLOAT16, RAGTILE_DTYPE_FLOAT32});
}

void Argument::require_contiguous_matrices() const {
  const bool contiguous =
      view_.column_stride == 1 && (view_.rows == 1 || view_.row_stride == view_.columns);
  require(contiguous || view_.empty(), *this, " has row stride ", view_.row_stride,
          " and column stride ", view_.column_stride, "; it must be contiguous");
}

void Argument::require_contiguous() const {
  require_contiguous_matrices();
  require(view_.empty() || view_.matrices == 1 ||
              view_.matrix_stride == int64_t{view_.rows} * view_.columns,
          *this, " has its groups ", view_.matrix_stride, " elements apart; it must be contiguous");
}

void Argument::require_aligned_rows() const {
  if (has_gemm_layout(view_)) return;
  fail(RAGTILE_INVALID_LAYOUT, *this, " is at ", view_.data, " with strides ",
       Shape::of(rank(), view_.matrix_stride, view_.row_stride, view_.column_stride),
       "; its rows must be contiguous, must not overlap and must start on multiples of ",
       kRowAlignment, " bytes");
}

void Argument::require_same_device(const Argument& other) const {
  const ragtile_device mine = tensor_.device;
  const ragtile_device theirs = other.tensor_.device;
  if (mine.type == theirs.type && (mine.type == RAGTILE_DEVICE_CPU || mine.index == theirs.index)) {
    return;
  }
  std::ostringstream devices;
  devices << *this << " is on " << mine << " but " << other << " is on " << theirs;
  fail(RAGTILE_INVALID_VALUE, devices.str(), "; all tensors must be on one device");
}

void Argument::require_writable(std::initializer_list<const Argument*> inputs) const {
  if (view_.empty()) return;
  std::array<std::pair<int64_t, int64_t>, 3> axes = {{{view_.matrix_stride, view_.matrices},
                                                      {view_.row_stride, view_.rows},
                                                      {view_.column_stride, view_.columns}}};
  std::ranges::sort(axes);
  int64_t span = 1;
  for (const auto& [stride, size] : axes) {
    require(size == 1 || stride >= span, *this, " has a stride of ", stride,
            ", which makes its elements overlap");
    span += stride * (size - 1);
  }
  for (const Argument* input : inputs) {
    require(!extents_overlap(view_, input->view_), *this, " overlaps ", *input, kOverlapRule);
  }
}

void Argument::require_apart_from(std::initializer_list<const Argument*> others) const {
  for (const Argument* other : others) {
    require(!share_bytes(view_, other->view_), *this, " overlaps ", *other, kOverlapRule);
  }
}

QuantizedArgument::QuantizedArgument(const ragtile_quantized& quantized, std::string_view name,
                                     bool may_be_plain)
    : name(name),
      data(quantized.data, name, ".data"),
      scales(quantized.scales, name, ".scales"),
      global_scale(quantized.global_scale, name, ".global_scale"),
      zero_points(quantized.zero_points, name, ".zero_points"),
      view{.format = quantized.format,
           .columns = 0,
           .data = data.view(),
           .scales = scales.view(),
           .global_scale = global_scale.view(),
           .swizzled = quantized.scale_layout == RAGTILE_SCALES_SWIZZLED,
           .high_first = quantized.nibble_order == RAGTILE_NIBBLES_HIGH_FIRST,
           .zero_points = zero_points.view()} {
  require(view.swizzled || quantized.scale_layout == RAGTILE_SCALES_ROW_MAJOR, name,
          ".scale_layout is ", static_cast<int>(quantized.scale_layout),
          "; it must be a RAGTILE_SCALES value");
  require(view.high_first || quantized.nibble_order == RAGTILE_NIBBLES_LOW_FIRST, name,
          ".nibble_order is ", static_cast<int>(quantized.nibble_order),
          "; it must be a RAGTILE_NIBBLES value");
  data.require_rank(2, 3, "a matrix or a stack of matrices");
  if (may_be_plain && view.format == formats::Plain::kId) {
    check_plain(*this, quantized.columns, view);
    return;
  }
  const formats::FormatInfo& format = formats::info_of(view.format);
  check_data(*this, format, quantized.columns, view);
  check_scales(*this, format, view);
  check_global_scale(*this, format, view);
  check_zero_points(*this, format);
}

Shape QuantizedArgument::shape() const {
  return Shape::of(data.rank(), view.data.matrices, view.data.rows, view.columns);
}

int32_t checked_max_sms(int32_t max_sms) {
  require(max_sms >= 0, "max_sms is ", max_sms, "; it must not be negative");
  return max_sms;
}

bool has_gemm_layout(const View& view) {
  const bool distinct = (view.rows == 1 || view.row_stride >= view.columns) &&
                        (view.matrices == 1 || view.matrix_stride > 0);
  return view.empty() || (view.has_aligned_rows() && distinct);
}

}  // namespace ragtile
