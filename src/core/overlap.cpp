#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <span>

namespace ragtile {
namespace {

struct Axis {
  int64_t stride;  // in bytes
  int64_t size;

  [[nodiscard]] int64_t reach() const { return stride * (size - 1); }
};

int64_t reach(std::span<const Axis> axes) {
  int64_t total = 0;
  for (const Axis& axis : axes) total += axis.reach();
  return total;
}

// A set of bytes. For a view, the last axis runs over the bytes of an element.
struct Bytes {
  intptr_t first;
  std::array<Axis, 4> axes;

  [[nodiscard]] intptr_t last() const { return first + reach(axes); }
};

Bytes bytes_of(const View& view) {
  const int size = size_of(view.dtype);
  return {reinterpret_cast<intptr_t>(view.data),
          {{{view.matrix_stride * size, view.matrices},
            {view.row_stride * size, view.rows},
            {view.column_stride * size, view.columns},
            {1, size}}}};
}

// Whether some index on each axis makes the offsets add up to `target`. The strides fall, so few
// indices on the first axis leave a remainder that the others can reach.
bool reaches(std::span<const Axis> axes, int64_t target) {
  if (axes.empty()) return target == 0;
  const auto [stride, size] = axes.front();
  const auto rest = axes.subspan(1);
  const int64_t least = (std::max<int64_t>(target - reach(rest), 0) + stride - 1) / stride;
  for (int64_t index = least; index < size && index * stride <= target; ++index) {
    if (reaches(rest, target - index * stride)) return true;
  }
  return false;
}

bool extents_overlap(const Bytes& a, const Bytes& b) {
  return a.first <= b.last() && b.first <= a.last();
}

// A shared byte lies at some offset from the start of `a` and some offset from the end of `b`.
bool intersect(const Bytes& a, const Bytes& b) {
  if (!extents_overlap(a, b)) return false;
  std::array<Axis, 8> axes{};
  std::ranges::copy(b.axes, std::ranges::copy(a.axes, axes.begin()).out);
  std::ranges::sort(axes, std::greater{}, &Axis::stride);
  size_t count = 0;
  for (const Axis axis : axes) {
    if (axis.reach() == 0) continue;
    if (count > 0 && axes[count - 1].stride == axis.stride) {
      axes[count - 1].size += axis.size - 1;
    } else {
      axes[count++] = axis;
    }
  }
  return reaches({axes.data(), count}, b.last() - a.first);
}

}  // namespace

bool extents_overlap(const View& first, const View& second) {
  return !first.empty() && !second.empty() && extents_overlap(bytes_of(first), bytes_of(second));
}

bool share_bytes(const View& first, const View& second) {
  return !first.empty() && !second.empty() && intersect(bytes_of(first), bytes_of(second));
}

bool touches(const View& view, const void* start, size_t bytes) {
  const Bytes range{reinterpret_cast<intptr_t>(start), {{{1, static_cast<int64_t>(bytes)}}}};
  return !view.empty() && bytes > 0 && intersect(bytes_of(view), range);
}

}  // namespace ragtile
