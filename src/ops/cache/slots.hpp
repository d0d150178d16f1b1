// The pool of an expert cache, and the operations that a backend runs on it.
//
// The pool starts with a CacheState and an entry for each slot. The slots follow, and each holds a
// copy of one expert's record. All of this stays on the device, so the host never waits to see it.
#pragma once

#include <ragtile/expert_cache.h>

#include <cstddef>

#include "ops/moe/expert_ids.hpp"

namespace ragtile {

constexpr int32_t kMostCachedExperts = RAGTILE_MAX_CACHED_EXPERTS;  // in one layer
constexpr int32_t kMostCacheSlots = 1 << 16;
constexpr int32_t kNoSlot = -1;

// The experts of all layers are numbered in one sequence, from 1.
struct ExpertRange {
  int32_t first;
  int32_t count;

  [[nodiscard]] RAGTILE_HOST_DEVICE bool has(int32_t number) const {
    return number >= first && number - first < count;
  }
};

struct SlotEntry {
  static constexpr int kExpertBits = 20;
  // Any later time is that of the call which last used the slot.
  static constexpr uint64_t kEmpty = 0;
  static constexpr uint64_t kCold = 1;        // its expert may go as soon as its call has ended
  static constexpr uint64_t kPrefetched = 2;  // no call has used it yet
  static constexpr uint64_t kFirstTime = 3;

  uint64_t bits;

  static RAGTILE_HOST_DEVICE SlotEntry of(int32_t expert, uint64_t time) {
    return {time << kExpertBits | static_cast<uint64_t>(expert)};
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t expert() const {
    return static_cast<int32_t>(bits % (1U << kExpertBits));
  }
  [[nodiscard]] RAGTILE_HOST_DEVICE uint64_t time() const { return bits >> kExpertBits; }
};

struct CacheCounts {
  uint64_t calls;
  uint64_t hits;
  uint64_t misses;
};

struct Transfer {
  int32_t expert;  // in its layer
  int32_t slot;
};

struct Transfers {
  int32_t count;
  Transfer each[kMostCachedExperts];
};

struct CacheState {
  uint32_t is_locked;  // from a call's LookUp to its Unlock, which guards all the rest
  CacheCounts counts;
  int32_t slots[kMostCachedExperts];  // of the running layer's experts, or kNoSlot if unused
  Transfers missing;
  Transfers prefetched;
};

// Finds a slot for each expert that a call uses, and lists those that must be copied.
struct LookUp {
  enum class Kind : uint8_t {
    kRecent,    // for few tokens, whose experts the next tokens are likely to need
    kSweep,     // for many, which need most experts and so say nothing about the next call
    kPrefetch,  // for the next layer, while the call still holds the lock
    kCount,     // for a call that reads the host's memory in place, so that all experts miss
  };

  Kind kind;
  CacheState* state;
  SlotEntry* entries;
  int32_t slots;
  int32_t layers;
  ExpertRange layer;
  ExpertIds ids;        // if absent, all experts are used
  ExpertRange running;  // a prefetch must not evict these
};

// Copies the listed records to their slots. A GEMM finds a bias by its slot too, so this also puts
// the biases of all used experts there.
struct Fetch {
  const Transfers* transfers;
  const std::byte* records;
  int64_t record_bytes;
  std::byte* pool;
  int64_t slot_bytes;

  const int32_t* slots;
  View biases[2];       // [1, E, N], or absent
  View slot_biases[2];  // FP32 [1, slots, N]

  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t experts_with_biases() const {
    return max(biases[0].rows, biases[1].rows);
  }
};

struct Unlock {
  CacheState* state;
};

}  // namespace ragtile
