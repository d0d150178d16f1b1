#include "cuda/runtime/launch.hpp"

#include <array>

namespace ragtile::gpu {

int largest_cluster(const DeviceScope& scope, const void* kernel, const LaunchShape& shape) {
  scope.context().prepare(kernel, shape.shared_bytes);
  constexpr int kPortableClusterBlocks = 8;
  if (shape.cluster_blocks > kPortableClusterBlocks)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allow a large cluster");
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes), scope.stream()};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "size a cluster");
  return max(blocks, 1);
}

int blocks_per_sm(const DeviceScope& scope, const void* kernel, int threads, int shared_bytes) {
  scope.context().prepare(kernel, shared_bytes);
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "size a grid");
  return blocks;
}

void launch(const DeviceScope& scope, const void* kernel, const LaunchShape& shape,
            const void* parameters) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (scope.context().prepare(kernel, shape.shared_bytes)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{
      shape.grid,     dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
      scope.stream(), attributes.data(),   count};
  void* argument = const_cast<void*>(parameters);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace ragtile::gpu
