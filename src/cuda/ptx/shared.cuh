// Shared memory: mbarriers, TMA, and matrix loads and stores.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

namespace ragtile::gpu::ptx {

namespace isa = ::cuda::ptx;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ uint32_t mapa(const void* pointer, int block) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// As __syncthreads for a whole cluster, but orders only shared memory, which is far quicker.
__device__ __forceinline__ void barrier_cluster_shared() {
  // CUDA 12.8 assembles this fence, but its headers have no function for it.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t ld_shared_cluster(const uint32_t& word, int block) {
  uint32_t value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];"
               : "=r"(value)
               : "r"(mapa(&word, block))
               : "memory");
  return value;
}

struct Mbarrier {
  uint64_t state;

  __device__ void init(uint32_t arrivals) { isa::mbarrier_init(&state, arrivals); }

  __device__ void arrive() { isa::mbarrier_arrive(&state); }

  __device__ void arrive_cluster(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(this, block))
                 : "memory");
  }

  __device__ void arrive_expect_tx(uint32_t bytes) {
    isa::mbarrier_arrive_expect_tx(isa::sem_release, isa::scope_cta, isa::space_shared, &state,
                                   bytes);
  }

  // Writes 16 bytes to `destination` in another block, and arrives there once they have landed.
  __device__ void st_async(int block, void* destination, uint4 value) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 16;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2, %3, %4, %5}, [%0];"
        :
        : "r"(mapa(this, block)), "r"(mapa(destination, block)), "r"(value.x), "r"(value.y),
          "r"(value.z), "r"(value.w)
        : "memory");
  }

  // Writes a word there, and counts its bytes among those that the barrier expects.
  __device__ void st_async(int block, float* destination, float value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%1], %2, [%0];"
                 :
                 : "r"(mapa(this, block)), "r"(mapa(destination, block)), "f"(value)
                 : "memory");
  }

  // Arrives once this thread's cp_async calls so far have landed. As in CUTLASS, wgmma may then
  // read their data with no proxy fence.
  __device__ void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ bool test_wait(uint32_t parity) {
    return isa::mbarrier_test_wait_parity(&state, parity);
  }

  __device__ void wait(uint32_t parity) {
    while (!isa::mbarrier_try_wait_parity(&state, parity)) {
    }
  }
};

// Makes initialized barriers visible to the cluster and to TMA.
__device__ __forceinline__ void fence_mbarrier_init() {
  isa::fence_mbarrier_init(isa::sem_release, isa::scope_cluster);
}

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

struct BoxStart {
  int32_t column;
  int32_t row;
  int32_t matrix = 0;
};

__device__ __forceinline__ void tma_load(void* destination, const CUtensorMap& map, BoxStart start,
                                         Mbarrier& full) {
  isa::cp_async_bulk_tensor(isa::space_cluster, isa::space_global, destination, &map,
                            {start.column, start.row, start.matrix}, &full.state);
}

// How soon the L2 may drop a line. These are the values that createpolicy gives.
enum class EvictionPolicy : uint64_t {
  kNormal = 0x1000'0000'0000'0000,
  kFirst = 0x12F0'0000'0000'0000
};

__device__ __forceinline__ void tma_load(void* destination, const CUtensorMap& map, BoxStart start,
                                         Mbarrier& full, EvictionPolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(start.column), "r"(start.row), "r"(start.matrix), "r"(shared_address(&full)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// For a map of four axes, whose second every box spans.
__device__ __forceinline__ void tma_load_4d(void* destination, const CUtensorMap& map,
                                            BoxStart start, Mbarrier& full,
                                            EvictionPolicy policy = EvictionPolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, 0, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(start.column), "r"(start.row), "r"(start.matrix), "r"(shared_address(&full)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void cp_async(float* destination, const float* source) {
  asm volatile(
      "cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(destination)),
      "l"(source)
      : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// If `enabled`, copies 16 bytes past the L1, and brings the rest of their cache line to the L2.
__device__ __forceinline__ void cp_async_l2_128b_if(bool enabled, uint32_t destination,
                                                    const void* source) {
  asm volatile(
      "{\n .reg .pred p;\n setp.ne.b32 p, %2, 0;\n @p "
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16;\n}" ::"r"(destination),
      "l"(source), "r"(int{enabled})
      : "memory");
}

// If `enabled`, copies 16 bytes past the L1, or writes zeros. A branch would keep it from
// overlapping the next copy.
__device__ __forceinline__ void cp_async_if(bool enabled, uint32_t destination, const void* source,
                                            bool zeros) {
  asm volatile(
      "{\n .reg .pred p, q;\n setp.ne.b32 p, %2, 0;\n setp.ne.b32 q, %3, 0;\n @p "
      "cp.async.cg.shared.global [%0], [%1], 16, q;\n}" ::"r"(destination),
      "l"(source), "r"(int{enabled}), "r"(int{zeros})
      : "memory");
}

// Copies the first `bytes` of 16, and writes zeros after them. It takes several more instructions.
__device__ __forceinline__ void cp_async_partial(uint32_t destination, const void* source,
                                                 int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

// Loads to the same place, and signals the same barrier, in both blocks of a pair.
__device__ __forceinline__ void tma_load_multicast(void* destination, const CUtensorMap& map,
                                                   BoxStart start, Mbarrier& full) {
  isa::cp_async_bulk_tensor(isa::space_cluster, isa::space_global, destination, &map,
                            {start.column, start.row, start.matrix}, &full.state, uint16_t{0b11});
}

__device__ __forceinline__ void tma_load_4d_multicast(void* destination, const CUtensorMap& map,
                                                      BoxStart start, Mbarrier& full) {
  isa::cp_async_bulk_tensor(isa::space_cluster, isa::space_global, destination, &map,
                            {start.column, 0, start.row, start.matrix}, &full.state,
                            uint16_t{0b11});
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, BoxStart start,
                                          const void* source) {
  isa::cp_async_bulk_tensor(isa::space_global, isa::space_shared, &map,
                            {start.column, start.row, start.matrix}, source);
}

__device__ __forceinline__ void tma_store_commit_group() { isa::cp_async_bulk_commit_group(); }

__device__ __forceinline__ void tma_store_wait_group_read() {
  isa::cp_async_bulk_wait_group_read(isa::n32_t<0>{});
}

// Puts this thread's reads and writes of shared memory before TMA's later ones.
__device__ __forceinline__ void fence_proxy_async() { isa::fence_proxy_async(isa::space_shared); }

// Where the 128-byte swizzle puts a 16-byte chunk of a row.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t chunk) {
  return row * 128 + (chunk ^ row % 8) * 16;
}

// The same for the 64-byte swizzle.
__device__ __forceinline__ uint32_t swizzled_64(uint32_t row, uint32_t chunk) {
  return row * 64 + (chunk ^ row / 2 % 4) * 16;
}

__device__ __forceinline__ float2 ld_shared_f32x2(uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

// Four 8 x 16-byte matrices; lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
__device__ __forceinline__ uint4 ldmatrix_x4(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ uint2 ldmatrix_x2(uint32_t address) {
  uint2 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

// Four 8 x 8 matrices of 16-bit values, transposed.
__device__ __forceinline__ uint4 ldmatrix_x4_trans(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ void stmatrix_x4(uint32_t address, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace ragtile::gpu::ptx
