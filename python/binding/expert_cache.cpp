// The expert cache. Python makes the cached stacks as views of each layer's records.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "core/view.hpp"
#include "functions.hpp"
#include "operands.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ragtile::binding {
namespace {

// Where each part of an operand starts in a record, in bytes. An absent one has 0.
using Offsets = std::array<int64_t, 3>;

class Cache {
 public:
  explicit Cache(const TorchTensor& pool) : Cache(pool, to_tensor(pool, "pool")) {}

  // The first result is uint8 [E, bytes of a record]. It keeps the cache alive.
  std::tuple<TorchTensor, Offsets, Offsets> add(const Operand& gate_up, const Operand& down) {
    const Quantized first = to_quantized(gate_up, "gate_up");
    const Quantized second = to_quantized(down, "down");
    const auto [cached_first, cached_second] = [&] {
      const nb::gil_scoped_release released;
      return cache_.add(first, second);
    }();
    const Tensor& data = cached_first.data;
    const auto offsets_of = [&](const Quantized& stack) {
      const auto offset = [&](const Tensor& part) -> int64_t {
        return part.data == nullptr ? 0
                                    : static_cast<char*>(part.data) - static_cast<char*>(data.data);
      };
      return Offsets{offset(stack.data), offset(stack.scales),
                     offset(stack.global_scale) + offset(stack.zero_points)};
    };
    const bool is_cpu = data.device.type == RAGTILE_DEVICE_CPU;
    const nb::ndarray<nb::pytorch, uint8_t> records(
        data.data,
        {static_cast<size_t>(data.shape[0]),
         static_cast<size_t>(data.strides[0] * size_of(data.dtype))},
        nb::find(this), {}, nb::dtype<uint8_t>(),
        is_cpu ? nb::device::cpu::value : nb::device::cuda::value, is_cpu ? 0 : data.device.index);
    return {nb::cast<TorchTensor>(nb::cast(records, nb::rv_policy::reference)),
            offsets_of(cached_first), offsets_of(cached_second)};
  }

  void update(const Operand& cached, const Operand& source) {
    const Quantized own = to_quantized(cached, "cached");
    const Quantized given = to_quantized(source, "source");
    const nb::gil_scoped_release released;
    cache_.update(own, given);
  }

  [[nodiscard]] std::tuple<uint64_t, uint64_t, int32_t> stats() const {
    const auto [hits, misses, slots] = cache_.stats();
    return {hits, misses, slots};
  }

 private:
  Cache(TorchTensor pool, const Tensor& bytes)
      : pool_(std::move(pool)), cache_(bytes.data, bytes.shape[0], bytes.device) {}

  TorchTensor pool_;
  ExpertCache cache_;
};

size_t size_for(const Operand& gate_up, const Operand& down, int32_t experts) {
  return ExpertCache::size_for(to_quantized(gate_up, "gate_up"), to_quantized(down, "down"),
                               experts);
}

}  // namespace

void define_expert_cache(nb::module_& module) {
  nb::class_<Cache>(module, "ExpertCache")
      .def(nb::init<const TorchTensor&>(), "pool"_a)
      .def("add", &Cache::add, "gate_up"_a, "down"_a)
      .def("update", &Cache::update, "cached"_a, "source"_a)
      .def("stats", &Cache::stats, nb::call_guard<nb::gil_scoped_release>())
      .def_static("size_for", size_for, "gate_up"_a, "down"_a, "experts"_a);
}

}  // namespace ragtile::binding
