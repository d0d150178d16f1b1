// Warps, clusters and grids.
#pragma once

#include <cstdint>

namespace ragtile::gpu {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr uint32_t kAllLanes = 0xFFFF'FFFF;

namespace ptx {

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// As lane(), but what is derived from it is recomputed at each use, and holds no register across a
// loop.
__device__ __forceinline__ int laneid() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpThreads);
}

// Tells the compiler that all lanes agree, so that it can keep the value in a uniform register.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ int warp() {
  return uniform(static_cast<int>(threadIdx.x / kWarpThreads));
}

// Stops the compiler from recomputing a value inside a loop.
__device__ __forceinline__ void keep_in_register(uint32_t& value) {
  asm volatile("" : "+r"(value));
}

__device__ __forceinline__ void keep_in_register(int64_t& value) { asm volatile("" : "+l"(value)); }

__device__ __forceinline__ void keep_in_register(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
}

template <class Element>
__device__ __forceinline__ void keep_in_register(const Element*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Hides a constant from the compiler, which then keeps it in a register and does not rematerialize
// it.
__device__ __forceinline__ uint32_t opaque(uint32_t constant) {
  return constant + threadIdx.y;  // all our blocks are one thread high
}

// The next kernel may now take any free room on the GPU, and wait there in its turn.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The other half of programmatic dependent launch; see launch.hpp.
__device__ __forceinline__ void griddepcontrol_wait(bool launch_dependents = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (launch_dependents) griddepcontrol_launch_dependents();
}

// Safe before that wait: the L2 is coherent, so a later write cannot leave a stale copy.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Also brings the rest of its cache line to the L2.
__device__ __forceinline__ float ld_global_l2_128b(const float* address) {
  float value;
  asm volatile("ld.global.L2::128B.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
  return value;
}

template <int kBytes>
__device__ __forceinline__ void ld_global_l2_128b(const void* address,
                                                  uint32_t (&words)[(kBytes + 3) / 4]) {
  if constexpr (kBytes == 16) {
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(address)
                 : "memory");
  } else {
    asm volatile("ld.global.L2::128B.u%2 %0, [%1];"
                 : "=r"(words[0])
                 : "l"(address), "n"(8 * kBytes)
                 : "memory");
  }
}

// True in one lane, and in the same one each time.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n .reg .pred p;\n elect.sync _|p, 0xFFFFFFFF;\n selp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// As __syncthreads, but for kThreads threads, whose warps may be in different places of the code.
template <int kBarrier, int kThreads>
__device__ __forceinline__ void barrier_sync() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// As atomicInc, and whoever sees its result sees this block's writes before its last barrier.
__device__ __forceinline__ uint32_t atomic_inc_acq_rel(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

// Orders nothing but arrival: data between blocks travels by mbarriers.
template <int kClusterBlocks>
__device__ __forceinline__ void barrier_cluster() {
  if constexpr (kClusterBlocks > 1) {
    asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
  }
}

}  // namespace ptx
}  // namespace ragtile::gpu
