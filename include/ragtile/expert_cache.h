/* Experts in host memory, of which one pool of device memory keeps the recent ones.
 *
 * ragtile_moe takes a cached pair in place of its weights, and copies the experts that are missing
 * on the device. Calls that share a cache take turns, on any streams and in CUDA graphs. Any other
 * function reads a cached stack from the host's memory in place.
 *
 * The functions here wait for the device, so they cannot be captured. */
#ifndef RAGTILE_EXPERT_CACHE_H
#define RAGTILE_EXPERT_CACHE_H

#include <ragtile/ragtile.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RAGTILE_MAX_CACHED_EXPERTS 1024 /* in one layer */

typedef struct ragtile_expert_cache ragtile_expert_cache;

/* A call counts each expert that it uses once. One that had to cross the link is a miss. */
typedef struct ragtile_expert_cache_stats {
  uint64_t hits;
  uint64_t misses;
  int32_t slots; /* how many experts the pool holds */
} ragtile_expert_cache_stats;

/* The bytes of a pool that holds this many of these experts. It reads none of their values. */
RAGTILE_API ragtile_status ragtile_expert_cache_size(const ragtile_quantized* gate_up,
                                                     const ragtile_quantized* down, int32_t experts,
                                                     size_t* bytes);

/* `pool` is on `device`, starts on a multiple of 16 bytes and must outlive the cache. */
RAGTILE_API ragtile_status ragtile_expert_cache_create(void* pool, size_t pool_bytes,
                                                       ragtile_device device,
                                                       ragtile_expert_cache** cache);

/* Frees the experts' host memory. `cache` may be NULL. */
RAGTILE_API void ragtile_expert_cache_destroy(ragtile_expert_cache* cache);

/* Copies a layer's stacks, from the CPU or the cache's device, to pinned memory of the cache's own.
 * A global scale must have E as its first dimension. Add layers in the order in which they run.
 * The results describe the copies, which only ragtile_expert_cache_update may write. */
RAGTILE_API ragtile_status ragtile_expert_cache_add(ragtile_expert_cache* cache,
                                                    const ragtile_quantized* gate_up,
                                                    const ragtile_quantized* down,
                                                    ragtile_quantized* cached_gate_up,
                                                    ragtile_quantized* cached_down);

/* Gives a cached stack new values, and empties the pool. `source` is laid out as the stack that was
 * added. Captured graphs stay valid. */
RAGTILE_API ragtile_status ragtile_expert_cache_update(ragtile_expert_cache* cache,
                                                       const ragtile_quantized* cached,
                                                       const ragtile_quantized* source);

RAGTILE_API ragtile_status ragtile_expert_cache_read_stats(ragtile_expert_cache* cache,
                                                           ragtile_expert_cache_stats* stats);

#ifdef __cplusplus
}
#endif

#endif
