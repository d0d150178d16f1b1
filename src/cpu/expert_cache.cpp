// The expert cache on the CPU, whose pool is ordinary memory. The cache's mutex is its only lock.
#include <cstring>

#include "cpu/backend.hpp"
#include "ops/cache/policy.hpp"

namespace ragtile::cpu {
namespace {

struct OneThread {
  static bool is_leader() { return true; }
  static void synchronize() {}
  static void set(int32_t& flag) { flag = 1; }
  static uint64_t least(uint64_t own) { return own; }

  static void for_each(int32_t count, auto visit) {
    for (int32_t index = 0; index < count; ++index) visit(index);
  }

  static int32_t count(int32_t count, auto holds) {
    int32_t total = 0;
    for_each(count, [&](int32_t index) { total += holds(index) ? 1 : 0; });
    return total;
  }
};

void place_biases(const View& from, const View& to, const int32_t* slots) {
  for (int32_t expert = 0; expert < from.rows; ++expert) {
    if (slots[expert] == kNoSlot) continue;
    for (int32_t column = 0; column < from.columns; ++column)
      *to.at<float>(0, slots[expert], column) = load_float(from, 0, expert, column);
  }
}

class Device : public CacheDevice {
 public:
  HostMemory allocate(size_t bytes) override {
    return {new std::byte[bytes], [](std::byte* memory) { delete[] memory; }};
  }
  void synchronize() override {}
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }
  void clear(void* memory, size_t bytes) override { std::memset(memory, 0, bytes); }
};

}  // namespace

void run(const LookUp& op) {
  LookUpScratch scratch;
  OneThread team;
  CachePolicy policy(op, scratch, team);
  policy.find_resident();
  policy.place_used();
}

void run(const Fetch& op) {
  for (int32_t i = 0; i < op.transfers->count; ++i) {
    const auto [expert, slot] = op.transfers->each[i];
    std::memcpy(op.pool + slot * op.slot_bytes, op.records + expert * op.record_bytes,
                op.record_bytes);
  }
  for (int i = 0; i < 2; ++i) place_biases(op.biases[i], op.slot_biases[i], op.slots);
}

void run(const Unlock&) {}

std::unique_ptr<CacheDevice> make_cache_device() { return std::make_unique<Device>(); }

}  // namespace ragtile::cpu
