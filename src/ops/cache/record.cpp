#include "ops/cache/record.hpp"

#include "formats/table.hpp"
#include "ops/arguments.hpp"
#include "ops/cache/slots.hpp"

namespace ragtile {
namespace {

struct Part {
  ragtile_tensor ragtile_quantized::* member;
  const char* name;
};

constexpr std::array kParts = {Part{&ragtile_quantized::data, ".data"},
                               Part{&ragtile_quantized::scales, ".scales"},
                               Part{&ragtile_quantized::global_scale, ".global_scale"},
                               Part{&ragtile_quantized::zero_points, ".zero_points"}};
constexpr std::array kStackNames = {"gate_up", "down"};

void for_each_part(auto& stacks, auto visit) {
  for (auto& stack : stacks) {
    for (const Part& part : kParts) {
      if ((stack.*part.member).dtype != RAGTILE_DTYPE_NONE) visit(stack.*part.member);
    }
  }
}

// From the first element of one expert's matrix to its last.
int64_t matrix_bytes(const ragtile_tensor& part) {
  int64_t elements = 1;
  for (int axis = 1; axis < part.rank; ++axis)
    elements += (part.shape[axis] - 1) * part.strides[axis];
  return elements * size_of(part.dtype);
}

std::byte* matrix_of(const ragtile_tensor& part, int64_t expert) {
  return static_cast<std::byte*>(part.data) + expert * part.strides[0] * size_of(part.dtype);
}

void place(ragtile_tensor& part, const Records& records, int64_t offset) {
  part.data = records.first + offset;
  part.shape[0] = records.count;
  part.strides[0] = records.stride / size_of(part.dtype);
}

bool have_same_layout(const ragtile_tensor& first, const ragtile_tensor& second) {
  if (first.dtype != second.dtype) return false;
  if (first.dtype == RAGTILE_DTYPE_NONE) return true;
  if (first.rank != second.rank) return false;
  for (int axis = 0; axis < first.rank; ++axis) {
    const bool has_stride = axis > 0 && first.shape[axis] > 1;
    if (first.shape[axis] != second.shape[axis]) return false;
    if (has_stride && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

}  // namespace

RecordSize check_records(const StackPair& stacks) {
  RecordSize size{};
  const int64_t experts = stacks[0].data.shape[0];
  for (size_t i = 0; i < stacks.size(); ++i) {
    const auto stack = QuantizedArgument::weights(stacks[i], kStackNames[i]);
    require(stack.data.rank() == 3 && !stack.view.data.empty(), stack.name, " has shape ",
            stack.shape(), "; it must be [E, N, K], and not empty");
    require_axes(stack.name, stack.shape(), {{"E", experts}, {"N"}, {"K"}});
    const ragtile_tensor& scale = stacks[i].global_scale;
    require(scale.dtype == RAGTILE_DTYPE_NONE || (scale.rank > 0 && scale.shape[0] == experts),
            stack.global_scale, " is one value; it must be [E], which may have a stride of 0");
    size.biases += bias_bytes(stack.view.data.rows);
  }
  require(experts <= kMostCachedExperts, "gate_up has ", experts,
          " experts; the limit for a cached layer is ", kMostCachedExperts);
  for_each_part(stacks, [&](const ragtile_tensor& part) {
    size.weights += round_up(matrix_bytes(part), kRecordAlignment);
  });
  return size;
}

StackPair lay_out(const StackPair& stacks, const Records& records, ragtile_device device) {
  StackPair placed = stacks;
  int64_t offset = 0;
  for_each_part(placed, [&](ragtile_tensor& part) {
    place(part, records, offset);
    part.device = device;
    offset += round_up(matrix_bytes(part), kRecordAlignment);
  });
  for (size_t i = 0; i < placed.size(); ++i)
    Argument(placed[i].data, kStackNames[i], ".data").require_aligned_rows();
  return placed;
}

std::optional<StackPair> moved(const StackPair& stacks, const Records& from, const Records& to) {
  StackPair placed = stacks;
  bool are_in_records = true;
  for_each_part(placed, [&](ragtile_tensor& part) {
    const int64_t offset =
        reinterpret_cast<intptr_t>(part.data) - reinterpret_cast<intptr_t>(from.first);
    are_in_records &= part.rank > 0 && part.shape[0] == from.count && offset >= 0 &&
                      offset + matrix_bytes(part) <= from.stride &&
                      (from.count == 1 || part.strides[0] * size_of(part.dtype) == from.stride);
    if (are_in_records) place(part, to, offset);
  });
  return are_in_records ? std::optional(placed) : std::nullopt;
}

void require_same_layout(const ragtile_quantized& source, const ragtile_quantized& cached) {
  const auto given = QuantizedArgument::weights(source, "source");
  const auto own = QuantizedArgument::weights(cached, "cached");
  require(source.format == cached.format && given.shape() == own.shape(), "source is ",
          formats::name_of(source.format), " of shape ", given.shape(), "; it must be ",
          formats::name_of(cached.format), " of shape ", own.shape(), ", as the cached stack is");
  require(source.scale_layout == cached.scale_layout && source.nibble_order == cached.nibble_order,
          "source must have the scale layout and the nibble order of the cached stack");
  for (const auto& [member, name] : kParts) {
    require(have_same_layout(source.*member, cached.*member), "source", name,
            " must have the type, the shape and each matrix's strides of the cached stack's");
  }
}

void copy_stack(const ragtile_quantized& from, const ragtile_quantized& to, CacheDevice& device) {
  for (const Part& part : kParts) {
    const ragtile_tensor& source = from.*part.member;
    if (source.dtype == RAGTILE_DTYPE_NONE) continue;
    for (int64_t expert = 0; expert < source.shape[0]; ++expert) {
      device.copy(matrix_of(to.*part.member, expert), matrix_of(source, expert),
                  matrix_bytes(source));
    }
  }
}

}  // namespace ragtile
