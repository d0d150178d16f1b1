#include "tensors.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <string>

namespace nb = nanobind;

namespace ragtile::binding {
namespace {

// The layout of DLPackExchangeAPI in version 1 of DLPack.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* older;
  std::array<void*, 3> owning_conversions;
  int (*borrow)(void* tensor, nb::dlpack::dltensor* view);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

const ExchangeTable* table = nullptr;

struct DtypeCode {
  uint8_t code;
  uint8_t bits;
  ragtile_dtype dtype;
};

constexpr std::array<DtypeCode, 8> kDtypeCodes = {{{4, 16, RAGTILE_DTYPE_BFLOAT16},
                                                   {2, 16, RAGTILE_DTYPE_FLOAT16},
                                                   {2, 32, RAGTILE_DTYPE_FLOAT32},
                                                   {10, 8, RAGTILE_DTYPE_FLOAT8_E4M3},
                                                   {14, 8, RAGTILE_DTYPE_FLOAT8_E8M0},
                                                   {1, 8, RAGTILE_DTYPE_UINT8},
                                                   {0, 32, RAGTILE_DTYPE_INT32},
                                                   {0, 64, RAGTILE_DTYPE_INT64}}};

}  // namespace

void load_exchange_table(nb::handle tensor_type) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  table = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table == nullptr) throw nb::python_error();
  while (table != nullptr && table->major_version != 1) table = table->older;
  if (table == nullptr) throw nb::import_error("this PyTorch does not offer version 1 of DLPack");
}

ragtile_tensor to_tensor(nb::handle tensor, const char* name, const char* member) {
  if (tensor.is_none()) return {};
  nb::dlpack::dltensor view;
  if (table->borrow(tensor.ptr(), &view) != 0) throw nb::python_error();
  const auto complaint = [&](const char* attribute, const char* rule) {
    return std::string(name) + member + " has " + attribute + " " +
           nb::str(tensor.attr(attribute)).c_str() + "; " + rule;
  };

  const auto* known = std::ranges::find_if(kDtypeCodes, [&](const DtypeCode& candidate) {
    return candidate.code == view.dtype.code && candidate.bits == view.dtype.bits;
  });
  if (known == kDtypeCodes.end()) {
    throw nb::type_error(complaint("dtype", "no ragtile function takes that").c_str());
  }
  const bool on_cuda = view.device.device_type == nb::device::cuda::value;
  if (!on_cuda && view.device.device_type != nb::device::cpu::value) {
    throw nb::value_error(complaint("device", "it must be cpu or cuda").c_str());
  }
  if (view.ndim > RAGTILE_MAX_RANK) {
    throw nb::value_error(complaint("shape", "that is too many dimensions").c_str());
  }

  ragtile_tensor result{static_cast<char*>(view.data) + view.byte_offset,
                        known->dtype,
                        {on_cuda ? RAGTILE_DEVICE_CUDA : RAGTILE_DEVICE_CPU, view.device.device_id},
                        view.ndim};
  std::copy_n(view.shape, view.ndim, result.shape);
  std::copy_n(view.strides, view.ndim, result.strides);
  return result;
}

Quantized to_quantized(const nb::tuple& parts, const char* name) {
  return {.format = static_cast<ragtile_format>(nb::cast<int>(parts[0])),
          .data = to_tensor(parts[1], name, ".data"),
          .scales = to_tensor(parts[2], name, ".scales"),
          .global_scale = to_tensor(parts[3], name, ".global_scale"),
          .scale_layout = static_cast<ragtile_scale_layout>(nb::cast<bool>(parts[4])),
          .nibble_order = static_cast<ragtile_nibble_order>(nb::cast<bool>(parts[5])),
          .columns = nb::cast<int64_t>(parts[6])};
}

void* current_stream(ragtile_device device) {
  void* stream = nullptr;
  if (device.type == RAGTILE_DEVICE_CUDA &&
      table->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace ragtile::binding
