// Which experts stay in the pool. Every backend runs this code, so all count the same hits.
//
// A Team is the threads that run it together: a thread block, or the CPU's one thread.
#pragma once

#include "ops/cache/slots.hpp"

namespace ragtile {

struct LookUpScratch {
  int32_t slots[kMostCachedExperts];
  int32_t is_used[kMostCachedExperts];
  bool is_prefetched[kMostCachedExperts];
};

template <class Team>
class CachePolicy {
  using Kind = LookUp::Kind;

 public:
  RAGTILE_HOST_DEVICE CachePolicy(const LookUp& op, LookUpScratch& scratch, Team& team)
      : op_(op), scratch_(scratch), team_(team), counts_(op.state->counts) {}

  // This needs no ids, so it can run while the router does.
  RAGTILE_HOST_DEVICE void find_resident() {
    team_.for_each(op_.layer.count, [&](int32_t expert) {
      scratch_.slots[expert] = kNoSlot;
      scratch_.is_used[expert] = op_.ids.view.present() ? 0 : 1;
      scratch_.is_prefetched[expert] = false;
    });
    team_.synchronize();
    team_.for_each(op_.kind == Kind::kCount ? 0 : op_.slots, [&](int32_t slot) {
      const SlotEntry entry = op_.entries[slot];
      if (!op_.layer.has(entry.expert())) return;
      const int32_t expert = entry.expert() - op_.layer.first;
      scratch_.slots[expert] = slot;
      scratch_.is_prefetched[expert] = entry.time() == SlotEntry::kPrefetched;
    });
  }

  RAGTILE_HOST_DEVICE void place_used() {
    const int32_t used = mark_used();
    const int32_t resident = count_used([&](int32_t e) { return scratch_.slots[e] != kNoSlot; });
    if (op_.kind != Kind::kPrefetch) {
      const int32_t hits =
          resident - count_used([&](int32_t e) { return scratch_.is_prefetched[e]; });
      if (team_.is_leader())
        op_.state->counts = {counts_.calls + 1, counts_.hits + hits, counts_.misses + used - hits};
      if (op_.kind == Kind::kCount) return;
      touch_resident();
    }
    if (team_.is_leader()) transfers().count = used - resident;
    if (used > resident) place_missing(share_of(used) - resident);
  }

 private:
  static constexpr uint64_t kNoVictim = ~uint64_t{0};

  [[nodiscard]] RAGTILE_HOST_DEVICE uint64_t now() const {
    return SlotEntry::kFirstTime + counts_.calls;
  }

  [[nodiscard]] RAGTILE_HOST_DEVICE Transfers& transfers() const {
    return op_.kind == Kind::kPrefetch ? op_.state->prefetched : op_.state->missing;
  }

  RAGTILE_HOST_DEVICE int32_t count_used(auto counts) {
    return team_.count(op_.layer.count, [&](int32_t expert) {
      return scratch_.is_used[expert] != 0 && counts(expert);
    });
  }

  // Returns how many are used. A large batch has mostly named all experts long before its end.
  RAGTILE_HOST_DEVICE int32_t mark_used() {
    constexpr int32_t kChoicesAtOnce = 4096;
    const auto choices = static_cast<int32_t>(op_.ids.slots());
    for (int32_t first = 0;; first += kChoicesAtOnce) {
      team_.for_each(min(choices - first, kChoicesAtOnce), [&](int32_t choice) {
        const int32_t expert = op_.ids.expert_at(first + choice);
        if (expert != kNoExpert) team_.set(scratch_.is_used[expert]);
      });
      team_.synchronize();
      const int32_t used = count_used([](int32_t) { return true; });
      if (used == op_.layer.count || choices - first <= kChoicesAtOnce) return used;
    }
  }

  RAGTILE_HOST_DEVICE void touch_resident() {
    team_.for_each(op_.layer.count, [&](int32_t expert) {
      const int32_t slot = scratch_.is_used[expert] != 0 ? scratch_.slots[expert] : kNoSlot;
      op_.state->slots[expert] = slot;
      const bool is_recent = op_.kind == Kind::kRecent;
      if (slot == kNoSlot || !(is_recent || scratch_.is_prefetched[expert])) return;
      op_.entries[slot] =
          SlotEntry::of(op_.layer.first + expert, is_recent ? now() : SlotEntry::kCold);
    });
  }

  // How many of a call's experts are worth keeping. If one pass through the model needs more than
  // the pool holds, keeping them all would evict each just before its turn.
  [[nodiscard]] RAGTILE_HOST_DEVICE int32_t share_of(int32_t used) const {
    if (op_.kind != Kind::kRecent) return 0;
    return used * op_.layers <= op_.slots ? used : (op_.slots - used) / op_.layers;
  }

  // Lower values are evicted first. Experts go in the order of how many passes have not used them.
  // Among equals, it is the one whose layer has just run, since its next chance is furthest off.
  [[nodiscard]] RAGTILE_HOST_DEVICE uint32_t worth_of(SlotEntry entry) const {
    constexpr uint32_t kMostAge = 1U << 30;
    if (entry.time() < SlotEntry::kFirstTime) return static_cast<uint32_t>(entry.time());
    const auto age = static_cast<uint32_t>(min(now() - entry.time(), uint64_t{kMostAge}));
    const uint32_t since_its_layer = age % op_.layers;
    return 2 * kMostAge - (age - since_its_layer) + since_its_layer;
  }

  // The worth and the number of the least worthy slot among this thread's.
  [[nodiscard]] RAGTILE_HOST_DEVICE uint64_t own_victim() const {
    uint64_t least = kNoVictim;
    team_.for_each(op_.slots, [&](int32_t slot) {
      const SlotEntry entry = op_.entries[slot];
      const int32_t expert = entry.expert();
      const bool is_needed = op_.layer.has(expert) ? scratch_.is_used[expert - op_.layer.first] != 0
                                                   : op_.running.has(expert);
      if (!is_needed)
        least = min(least, uint64_t{worth_of(entry)} << 32 | static_cast<uint32_t>(slot));
    });
    return least;
  }

  // The host has made sure that there are enough victims.
  RAGTILE_HOST_DEVICE void place_missing(int32_t worth_keeping) {
    team_.synchronize();
    const bool prefetches = op_.kind == Kind::kPrefetch;
    uint64_t own = own_victim();
    int32_t placed = 0;
    for (int32_t expert = 0; expert < op_.layer.count; ++expert) {
      if (scratch_.is_used[expert] == 0 || scratch_.slots[expert] != kNoSlot) continue;
      if (team_.least(own) == own) {
        const auto slot = static_cast<int32_t>(own);
        const uint64_t time = placed < worth_keeping ? now() : SlotEntry::kCold;
        op_.entries[slot] =
            SlotEntry::of(op_.layer.first + expert, prefetches ? SlotEntry::kPrefetched : time);
        transfers().each[placed] = {expert, slot};
        if (!prefetches) op_.state->slots[expert] = slot;
        own = own_victim();
      }
      ++placed;
    }
  }

  const LookUp& op_;
  LookUpScratch& scratch_;
  Team& team_;
  CacheCounts counts_;
};

}  // namespace ragtile
