// A record is all parts of one expert's two matrices, back to back, so that one copy moves it.
#pragma once

#include <ragtile/ragtile.h>

#include <array>
#include <cstddef>
#include <optional>

#include "core/math.hpp"
#include "ops/cache/device.hpp"

namespace ragtile {

constexpr int64_t kRecordAlignment = 256;

// A layer's gate_up and down.
using StackPair = std::array<ragtile_quantized, 2>;

// Evenly spaced records.
struct Records {
  std::byte* first;
  int64_t stride;
  int32_t count;
};

struct RecordSize {
  int64_t weights;
  int64_t biases;  // which only a slot has room for

  [[nodiscard]] int64_t slot() const { return weights + biases; }
};

inline int64_t bias_bytes(int32_t rows) {
  return round_up(rows * int64_t{sizeof(float)}, kRecordAlignment);
}

// Checks that a cache can hold these.
RecordSize check_records(const StackPair& stacks);

// Where the parts of `stacks` go. Each matrix keeps its strides.
StackPair lay_out(const StackPair& stacks, const Records& records, ragtile_device device);

// The same parts in other records, unless some part is not laid out in `from`.
std::optional<StackPair> moved(const StackPair& stacks, const Records& from, const Records& to);

// Checks that `source` has the format, the shapes and the matrices' strides of `cached`.
void require_same_layout(const ragtile_quantized& source, const ragtile_quantized& cached);

void copy_stack(const ragtile_quantized& from, const ragtile_quantized& to, CacheDevice& device);

}  // namespace ragtile
