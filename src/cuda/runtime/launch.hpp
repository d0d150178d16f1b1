#pragma once

#include "cuda/runtime/context.hpp"

namespace ragtile::gpu {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// On Hopper and later the kernel may start while the one before it drains, so it must call
// ptx::griddepcontrol_wait before it writes global memory or reads what may still change. Unless
// its problem says otherwise, that is all of its input.
void launch(const DeviceScope& scope, const void* kernel, const LaunchShape& shape,
            const void* parameters);

// The most blocks of this shape that can form a cluster on the stream's SMs, which may be a small
// partition of the GPU.
int largest_cluster(const DeviceScope& scope, const void* kernel, const LaunchShape& shape);

// How many of this shape's clusters can run at once, which may be none. After this call, they may
// have up to 16 blocks.
int resident_clusters(const DeviceScope& scope, const void* kernel, const LaunchShape& shape);

// How many blocks the registers and the shared memory of one SM can hold.
int blocks_per_sm(const DeviceScope& scope, const void* kernel, int threads, int shared_bytes);

template <class Parameters>
void launch(const DeviceScope& scope, void (*kernel)(Parameters), const LaunchShape& shape,
            const Parameters& parameters) {
  launch(scope, reinterpret_cast<const void*>(kernel), shape, &parameters);
}

}  // namespace ragtile::gpu
