// GEMM operands of small integers and power-of-two scales, so that every sum is exact. Their values
// are worked out here, and not by the library.
#pragma once

#include <array>
#include <random>

#include "backends.hpp"
#include "formats/table.hpp"

namespace ragtile {

// What one scale of FP8_1X128 covers.
enum class Sharing { kBlock, kRow, kMatrix };

struct OperandKind {
  ragtile_format format;
  Sharing sharing = Sharing::kBlock;
  bool is_swizzled = false;
  bool is_high_first = false;
  bool has_zero_points = false;
};

// A stack [matrices, rows, columns]. NVFP4 gets a global scale for each row.
class ExactOperand {
 public:
  ExactOperand(Device device, OperandKind kind, int64_t matrices, int64_t rows, int64_t columns)
      : values(matrices * rows * columns),
        device_(device),
        matrices_(matrices),
        rows_(rows),
        columns_(columns),
        random_(values.size()) {
    if (kind.format == RAGTILE_FORMAT_FP8_PER_TOKEN)
      kind = {RAGTILE_FORMAT_FP8_1X128, Sharing::kRow};
    view.format = kind.format;
    if (kind.format == RAGTILE_FORMAT_BFLOAT16) {
      view.data = integers<formats::BFloat16>();
      return;
    }
    visit_format(kind.format, [&]<class Format>(Format) {
      if constexpr (Format::Element::kPerByte == 1) {
        view.data = integers<typename Format::Element>();
      } else {
        view.data = nibbles(values_of(typename Format::Element{}), kind.is_high_first);
      }
      if constexpr (std::same_as<typename Format::Scale, formats::Float32>) {
        view.scales = fp8_scales(kind);
      } else if constexpr (formats::HasZeroPoints<Format>) {
        if (kind.has_zero_points) view.zero_points = zero_points(Format::kBlockColumns);
        view.scales = microscales<formats::BFloat16>(Format::kBlockColumns, false);
      } else {
        view.scales = microscales<typename Format::Scale>(Format::kBlockColumns, kind.is_swizzled);
      }
      if (Format::kHasGlobalScale) view.global_scale = float_scales(1, columns);
    });
    if (kind.is_swizzled) view.scale_layout = RAGTILE_SCALES_SWIZZLED;
    if (kind.is_high_first) view.nibble_order = RAGTILE_NIBBLES_HIGH_FIRST;
  }

  // The only matrix of the stack.
  [[nodiscard]] Quantized matrix() const {
    Quantized result = view;
    for (Tensor* part : {&result.data, &result.scales, &result.zero_points}) {
      if (part->rank == 0) continue;
      const int64_t row_stride = part->strides[1];
      const int64_t column_stride = part->strides[2];
      *part = tensor(part->data, part->dtype, {part->shape[1], part->shape[2]}, device_);
      part->strides[0] = row_stride;
      part->strides[1] = column_stride;
    }
    return result;
  }

  Quantized view{};
  std::vector<float> values;

 private:
  template <class Element>
  Tensor store(const std::vector<Element>& elements, ragtile_dtype dtype, int64_t rows,
               int64_t columns) {
    buffers_.push_back(Buffer(device_, dtype, {matrices_, rows, columns}));
    buffers_.back().write(elements);
    return buffers_.back().view;
  }

  template <class Element>
  Tensor integers() {
    std::ranges::generate(values, [&] { return static_cast<float>(random_() % 7) - 3; });
    std::vector<Element> codes(values.size());
    std::ranges::transform(values, codes.begin(), Element::from);
    return store(codes, Element::kDtype, rows_, columns_);
  }

  using Nibbles = std::array<float, 16>;

  static Nibbles values_of(formats::E2M1) {
    return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  }
  static Nibbles values_of(formats::Int4) {
    return {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  }

  Tensor nibbles(const Nibbles& of_code, bool high_first) {
    std::vector<uint8_t> bytes(values.size() / 2);
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t code = random_() % 16;
      values[i] = of_code[code];
      bytes[i / 2] |= code << ((i % 2 == 0) == high_first ? 4 : 0);
    }
    return store(bytes, RAGTILE_DTYPE_UINT8, rows_, columns_ / 2);
  }

  // Draws a zero point for each group, and moves the symmetric values to it.
  Tensor zero_points(int64_t width) {
    const int64_t across = ceil_div(columns_, width);
    std::vector<uint8_t> zeros(matrices_ * rows_ * across);
    std::ranges::generate(zeros, [&] { return static_cast<uint8_t>(random_() % 16); });
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] += static_cast<float>(8 - zeros[i / columns_ * across + i % columns_ / width]);
    return store(zeros, RAGTILE_DTYPE_UINT8, rows_, across);
  }

  // Draws a scale for each block, and multiplies the values by it.
  std::vector<float> scale_blocks(int64_t height, int64_t width) {
    const int64_t down = ceil_div(rows_, height);
    const int64_t across = ceil_div(columns_, width);
    std::vector<float> scales(matrices_ * down * across);
    std::ranges::generate(scales, [&] { return static_cast<float>(1 << random_() % 3); });
    for (int64_t row = 0; row < matrices_ * rows_; ++row) {
      const float* const own = &scales[(row / rows_ * down + row % rows_ / height) * across];
      for (int64_t k = 0; k < columns_; ++k) values[row * columns_ + k] *= own[k / width];
    }
    return scales;
  }

  Tensor float_scales(int64_t height, int64_t width) {
    return store(scale_blocks(height, width), RAGTILE_DTYPE_FLOAT32, ceil_div(rows_, height),
                 ceil_div(columns_, width));
  }

  Tensor fp8_scales(const OperandKind& kind) {
    if (kind.sharing == Sharing::kBlock)
      return float_scales(kind.format == RAGTILE_FORMAT_FP8_128X128 ? 128 : 1, 128);
    Tensor scales = float_scales(kind.sharing == Sharing::kRow ? 1 : rows_, columns_);
    scales.shape[1] = rows_;
    scales.shape[2] = ceil_div(columns_, 128);
    scales.strides[1] = kind.sharing == Sharing::kRow ? 1 : 0;
    scales.strides[2] = 0;
    return scales;
  }

  template <class Scale>
  Tensor microscales(int64_t width, bool is_swizzled) {
    const std::vector<float> scales = scale_blocks(1, width);
    const int64_t across = ceil_div(columns_, width);
    const int64_t stored_rows = is_swizzled ? round_up(rows_, 128) : rows_;
    const int64_t stored_across = is_swizzled ? round_up(across, 4) : across;
    std::vector<Scale> codes(matrices_ * stored_rows * stored_across);
    for (int64_t i = 0; i < std::ssize(scales); ++i) {
      const int64_t row = i / across / rows_ * stored_rows + i / across % rows_;
      const int64_t column = i % across;
      const int64_t tile = row / 128 * (stored_across / 4) + column / 4;
      const int64_t swizzled = tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
      codes[is_swizzled ? swizzled : i] = Scale::from(scales[i]);
    }
    return store(codes, Scale::kDtype, stored_rows, stored_across);
  }

  Device device_;
  int64_t matrices_;
  int64_t rows_;
  int64_t columns_;
  std::mt19937 random_;
  std::vector<Buffer> buffers_;
};

}  // namespace ragtile
