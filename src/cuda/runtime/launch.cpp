#include "cuda/runtime/launch.hpp"

#include <array>

namespace ragtile::gpu {
namespace {

cudaLaunchAttribute cluster_size(const LaunchShape& shape) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  return attribute;
}

cudaLaunchConfig_t configuration(const DeviceScope& scope, const LaunchShape& shape,
                                 cudaLaunchAttribute* attributes = nullptr, unsigned count = 0) {
  return {shape.grid,     dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
          scope.stream(), attributes,          count};
}

}  // namespace

int largest_cluster(const DeviceScope& scope, const void* kernel, const LaunchShape& shape) {
  scope.context().prepare(kernel, shape.shared_bytes);
  const cudaLaunchConfig_t config = configuration(scope, shape);
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "size a cluster");
  return max(blocks, 1);
}

int resident_clusters(const DeviceScope& scope, const void* kernel, const LaunchShape& shape) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow a large cluster");
  if (largest_cluster(scope, kernel, shape) < shape.cluster_blocks) return 0;
  cudaLaunchAttribute size = cluster_size(shape);
  const cudaLaunchConfig_t config = configuration(scope, shape, &size, 1);
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "count clusters");
  return clusters;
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
  if (shape.cluster_blocks > 1) attributes[count++] = cluster_size(shape);
  const cudaLaunchConfig_t config = configuration(scope, shape, attributes.data(), count);
  void* argument = const_cast<void*>(parameters);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace ragtile::gpu
