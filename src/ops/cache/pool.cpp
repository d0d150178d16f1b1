#include "ops/cache/pool.hpp"

namespace ragtile {
namespace {

// With this many choices for an average expert, a call needs most experts. With the second number
// it needs nearly all, so that little of a prefetch is wasted.
constexpr int64_t kChoicesOfSweep = 4;
constexpr int64_t kChoicesOfPrefetch = 32;

constexpr size_t kFixedBytes = sizeof(CacheState) + kRecordAlignment;

Fetch fetch_of(const Pool& pool, const CachedLayer& layer, const Transfers& transfers) {
  return {&transfers, layer.records.first, layer.records.stride, pool.slots.first,
          pool.slots.stride};
}

// Points the projections at the slots, and has `fetch` put their biases after the weights.
void read_from_slots(Layer& layer, const StackPair& in_pool, const Pool& pool, Fetch& fetch) {
  layer.matrices = {pool.state->slots, RAGTILE_DTYPE_INT32, 1, 1, layer.experts(), 0, 0, 1};
  fetch.slots = pool.state->slots;
  std::byte* room = pool.slots.first + fetch.record_bytes;
  size_t index = 0;
  for (Projection* projection : {&layer.gate_up, &layer.down}) {
    projection->weights = QuantizedArgument::weights(in_pool[index], "a cached stack").view;
    const int32_t rows = projection->weights.data.rows;
    if (projection->bias.present()) {
      fetch.biases[index] = projection->bias;
      const int64_t row_stride = pool.slots.stride / size_of(RAGTILE_DTYPE_FLOAT32);
      projection->bias = {room, RAGTILE_DTYPE_FLOAT32, 1, pool.slots.count, rows, 0, row_stride, 1};
      fetch.slot_biases[index] = projection->bias;
    }
    room += bias_bytes(rows);
    ++index;
  }
}

}  // namespace

Pool Pool::divide(void* memory, size_t bytes, int64_t slot_bytes) {
  const size_t fitting = (bytes - min(bytes, kFixedBytes)) / (slot_bytes + sizeof(SlotEntry));
  const auto count = static_cast<int32_t>(min(fitting, size_t{kMostCacheSlots}));
  auto* const first = static_cast<std::byte*>(memory);
  const auto tables = static_cast<int64_t>(sizeof(CacheState) + count * sizeof(SlotEntry));
  return {static_cast<CacheState*>(memory),
          reinterpret_cast<SlotEntry*>(first + sizeof(CacheState)),
          {first + round_up(tables, kRecordAlignment), slot_bytes, count}};
}

size_t Pool::bytes_for(int64_t slots, int64_t slot_bytes) {
  return kFixedBytes + slots * (slot_bytes + sizeof(SlotEntry));
}

CachePlan plan_cached(const Layer& layer, const StackPair& stacks, const Pool& pool, int32_t layers,
                      const CachedLayer& own, const CachedLayer* next) {
  using Kind = LookUp::Kind;
  const int32_t experts = layer.experts();
  const LookUp all{Kind::kCount, pool.state, pool.entries, pool.slots.count, layers};
  CachePlan plan{.look_up = all, .layer = layer};
  plan.look_up.layer = own.experts;
  if (!layer.is_sorted) plan.look_up.ids = layer.ids;
  require(experts <= own.experts.count, "gate_up has ", experts, " experts, but its cache holds ",
          own.experts.count);

  const int32_t most_used = layer.is_sorted ? experts : min(experts, layer.slots());
  const std::optional<StackPair> in_pool = moved(stacks, own.records, pool.slots);
  if (!in_pool || most_used > pool.slots.count) return plan;
  plan.look_up.kind = layer.slots() < kChoicesOfSweep * experts ? Kind::kRecent : Kind::kSweep;
  read_from_slots(plan.layer, *in_pool, pool,
                  plan.fetch.emplace(fetch_of(pool, own, pool.state->missing)));

  if (next != nullptr && layer.slots() >= kChoicesOfPrefetch * experts &&
      experts + next->experts.count <= pool.slots.count) {
    LookUp ahead = all;
    ahead.kind = Kind::kPrefetch;
    ahead.layer = next->experts;
    ahead.running = own.experts;
    plan.prefetch = {ahead, fetch_of(pool, *next, pool.state->prefetched)};
  }
  return plan;
}

}  // namespace ragtile
