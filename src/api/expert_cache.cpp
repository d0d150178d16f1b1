// The expert cache of the C interface. A layer's call finds its cache by its weights' address.
#include "api/expert_cache.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "api/calls.hpp"
#include "ops/cache/pool.hpp"

using namespace ragtile;
using namespace ragtile::api;

struct ragtile_expert_cache {
 public:
  ragtile_expert_cache(void* memory, size_t bytes, ragtile_device device)
      : memory_(memory), bytes_(bytes), device_id_(device) {
    require(bytes >= Pool::bytes_for(0, 0), "the pool has ", bytes,
            " bytes, which cannot hold even the cache's tables of ", Pool::bytes_for(0, 0));
    require(memory != nullptr && reinterpret_cast<uintptr_t>(memory) % kRowAlignment == 0,
            "pool is at ", memory, "; it must start on a multiple of ", kRowAlignment,
            " bytes, and not be null");
    if (is_cpu(device)) {
      device_ = cpu::make_cache_device();
    } else {
      on_gpu(device, nullptr, [&](auto queue) { device_ = gpu::make_cache_device(queue); });
    }
    device_->synchronize();  // the memory's last user may not be done with it
    device_->clear(memory, sizeof(CacheState));
  }

  // Returns the number of the new layer.
  size_t add(const StackPair& stacks, StackPair& cached) {
    const std::scoped_lock lock(mutex_);
    const RecordSize size = check_records(stacks);
    for (const ragtile_quantized& stack : stacks) require_readable(stack);
    const auto experts = static_cast<int32_t>(stacks[0].data.shape[0]);
    const int32_t first =
        layers_.empty() ? 1 : layers_.back().experts.first + layers_.back().experts.count;
    require(first + experts <= 1 << SlotEntry::kExpertBits, "the cache would have ",
            first + experts - 1, " experts; the limit is ", (1 << SlotEntry::kExpertBits) - 1);
    const Pool pool = pool_for(size.slot());

    HostMemory memory = device_->allocate(experts * size.weights);
    const Records records{memory.get(), size.weights, experts};
    cached = lay_out(stacks, records, device_id_);
    device_->synchronize();
    for (size_t i = 0; i < stacks.size(); ++i) copy_stack(stacks[i], cached[i], *device_);
    if (std::exchange(pool_, pool).slots.stride != pool.slots.stride) forget_all();
    host_memory_.push_back(std::move(memory));
    layers_.push_back({records, {first, experts}});
    return layers_.size() - 1;
  }

  void update(const ragtile_quantized& cached, const ragtile_quantized& source) {
    const std::scoped_lock lock(mutex_);
    require_same_layout(source, cached);
    require_readable(source);
    require(
        std::ranges::any_of(layers_,
                            [&](const CachedLayer& layer) {
                              return moved({cached, {}}, layer.records, layer.records).has_value();
                            }),
        "cached is not a stack that this cache has returned");
    device_->synchronize();
    copy_stack(source, cached, *device_);
    forget_all();
  }

  ragtile_expert_cache_stats stats() {
    const std::scoped_lock lock(mutex_);
    CacheCounts counts{};
    device_->synchronize();
    device_->copy(&counts, &static_cast<CacheState*>(memory_)->counts, sizeof counts);
    return {counts.hits, counts.misses, pool_.slots.count};
  }

  void run(size_t index, const Layer& layer, const StackPair& stacks, void* stream,
           const std::function<void(const Layer&)>& run_layer) {
    const std::scoped_lock lock(mutex_);
    const CachedLayer* const next = index + 1 < layers_.size() ? &layers_[index + 1] : nullptr;
    const CachePlan plan = plan_cached(layer, stacks, pool_, static_cast<int32_t>(layers_.size()),
                                       layers_[index], next);
    is_in_a_graph_ |= device_->begin_call(stream);
    run_on(device_id_, stream, plan.look_up);
    if (plan.fetch) run_on(device_id_, stream, *plan.fetch);
    if (plan.prefetch) {
      run_on(device_id_, stream, plan.prefetch->look_up);
      run_on(device_id_, device_->fork(stream), plan.prefetch->fetch);
    }
    run_layer(plan.layer);
    if (plan.prefetch) device_->join(stream);
    run_on(device_id_, stream, Unlock{pool_.state});
    device_->end_call(stream);
  }

 private:
  void require_readable(const ragtile_quantized& stack) const {
    const ragtile_device where = stack.data.device;
    require(is_cpu(where) || (!is_cpu(device_id_) && where.index == device_id_.index),
            "the weights are on cuda:", where.index,
            "; they must be on the CPU or on the cache's device");
  }

  // All slots have the size of the largest expert.
  [[nodiscard]] Pool pool_for(int64_t slot_bytes) const {
    if (slot_bytes <= pool_.slots.stride) return pool_;
    require(!is_in_a_graph_, "these experts take ", slot_bytes, " bytes each, but a CUDA graph ",
            "has captured the cache with slots of ", pool_.slots.stride, "; add all layers first");
    const Pool pool = Pool::divide(memory_, bytes_, slot_bytes);
    require(pool.slots.count > 0, "the pool has ", bytes_,
            " bytes, but one of these experts needs ", Pool::bytes_for(1, slot_bytes),
            "; give it room for at least one token's experts");
    return pool;
  }

  void forget_all() { device_->clear(pool_.entries, pool_.slots.count * sizeof(SlotEntry)); }

  void* memory_;
  size_t bytes_;
  ragtile_device device_id_;
  std::unique_ptr<CacheDevice> device_;
  std::mutex mutex_;
  Pool pool_{};
  std::vector<HostMemory> host_memory_;
  std::vector<CachedLayer> layers_;
  bool is_in_a_graph_ = false;
};

namespace ragtile::api {
namespace {

struct Place {
  ragtile_expert_cache* cache;
  size_t layer;
};

class Directory {
 public:
  // Never destroyed, since a cache may outlive the program's other statics.
  static Directory& instance() {
    static auto* const directory = new Directory;
    return *directory;
  }

  void add(const ragtile_quantized& gate_up, Place place) {
    const std::scoped_lock lock(mutex_);
    places_[gate_up.data.data] = place;
  }

  void remove(const ragtile_expert_cache* cache) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(places_, [&](const auto& entry) { return entry.second.cache == cache; });
  }

  std::optional<Place> find(const ragtile_quantized& gate_up) {
    const std::shared_lock lock(mutex_);
    const auto found = places_.find(gate_up.data.data);
    return found == places_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::shared_mutex mutex_;
  std::map<const void*, Place> places_;
};

ragtile_expert_cache& checked(ragtile_expert_cache* cache) {
  required(cache, "cache");
  return *cache;
}

}  // namespace

bool run_through_cache(const Layer& layer, const ragtile_quantized& gate_up,
                       const ragtile_quantized& down, void* stream,
                       const std::function<void(const Layer&)>& run) {
  const std::optional<Place> place = Directory::instance().find(gate_up);
  if (place) place->cache->run(place->layer, layer, {gate_up, down}, stream, run);
  return place.has_value();
}

}  // namespace ragtile::api

ragtile_status ragtile_expert_cache_size(const ragtile_quantized* gate_up,
                                         const ragtile_quantized* down, int32_t experts,
                                         size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes");
    require(experts > 0, "experts is ", experts, "; it must be positive");
    const RecordSize size = check_records({required(gate_up, "gate_up"), required(down, "down")});
    *bytes = Pool::bytes_for(experts, size.slot());
  });
}

ragtile_status ragtile_expert_cache_create(void* pool, size_t pool_bytes, ragtile_device device,
                                           ragtile_expert_cache** cache) {
  return guarded([&] {
    required(cache, "cache");
    *cache = new ragtile_expert_cache(pool, pool_bytes, device);
  });
}

void ragtile_expert_cache_destroy(ragtile_expert_cache* cache) {
  Directory::instance().remove(cache);
  delete cache;
}

ragtile_status ragtile_expert_cache_add(ragtile_expert_cache* cache,
                                        const ragtile_quantized* gate_up,
                                        const ragtile_quantized* down,
                                        ragtile_quantized* cached_gate_up,
                                        ragtile_quantized* cached_down) {
  return guarded([&] {
    required(cached_gate_up, "cached_gate_up");
    required(cached_down, "cached_down");
    StackPair cached{};
    const size_t layer =
        checked(cache).add({required(gate_up, "gate_up"), required(down, "down")}, cached);
    Directory::instance().add(cached[0], {cache, layer});
    *cached_gate_up = cached[0];
    *cached_down = cached[1];
  });
}

ragtile_status ragtile_expert_cache_update(ragtile_expert_cache* cache,
                                           const ragtile_quantized* cached,
                                           const ragtile_quantized* source) {
  return guarded(
      [&] { checked(cache).update(required(cached, "cached"), required(source, "source")); });
}

ragtile_status ragtile_expert_cache_read_stats(ragtile_expert_cache* cache,
                                               ragtile_expert_cache_stats* stats) {
  return guarded([&] {
    required(stats, "stats");
    *stats = checked(cache).stats();
  });
}
