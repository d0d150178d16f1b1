// How a cache divides its pool, and what a layer's call does with it.
#pragma once

#include "ops/cache/record.hpp"
#include "ops/cache/slots.hpp"
#include "ops/moe/layer.hpp"

namespace ragtile {

struct Pool {
  CacheState* state;
  SlotEntry* entries;
  Records slots;

  // It has no slots if `bytes` is too small for one.
  static Pool divide(void* memory, size_t bytes, int64_t slot_bytes);
  static size_t bytes_for(int64_t slots, int64_t slot_bytes);
};

struct CachedLayer {
  Records records;  // in the host's memory
  ExpertRange experts;
};

struct CachePlan {
  struct Step {
    LookUp look_up;
    Fetch fetch;
  };

  LookUp look_up;
  std::optional<Fetch> fetch;    // absent if the layer reads the records in place
  std::optional<Step> prefetch;  // its fetch may run beside the layer
  Layer layer;                   // the same call, on the weights where they now are
};

// Chooses from the sizes alone. `stacks` are the layer's weights, and `next` may be null.
CachePlan plan_cached(const Layer& layer, const StackPair& stacks, const Pool& pool, int32_t layers,
                      const CachedLayer& own, const CachedLayer* next);

}  // namespace ragtile
