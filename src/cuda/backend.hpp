// The CUDA backend, as the API sees it.
#pragma once

#include "ops/cache/device.hpp"
#include "ops/moe/plan.hpp"
#include "ops/quantize.hpp"
#include "ops/training.hpp"

namespace ragtile {
struct Fetch;
struct Linear;
struct LookUp;
struct Normalize;
struct Router;
struct Unlock;
}  // namespace ragtile

namespace ragtile::gpu {

struct Queue {
  int device;
  void* stream;
};

void run(const QuantizeProblem& problem, Queue queue);
void run(const DequantizeProblem& problem, Queue queue);
void run(const MGroupedGemm& problem, Queue queue);
void run(const KGroupedGemm& problem, Queue queue);
void run(const GatedGemm& problem, Queue queue);
void run(const GatheringGemm& problem, Queue queue);
void run(const StreamingGemm& problem, Queue queue);
void run(const QuantizingGemm& problem, Queue queue);
void run(const SharedStreaming& problem, Queue queue);
void run(const Linear& problem, Queue queue);
void run(const Normalize& op, Queue queue);
void run(const Router& router, Queue queue);
void run(const BothWaysProblem& problem, Queue queue);
void run(const PlainTranspose& problem, Queue queue);
void run(const Requantize& problem, Queue queue);
void run(const BiasGradientProblem& problem, Queue queue);
void run(const Refresh& problem, Queue queue);

void run(const Sort& op, Queue queue);
void run(const ActivationGradient& op, Queue queue);
void run(const Shrink& op, Queue queue);
void run(const Expand& op, Queue queue);
void run(const FactorGradient& op, Queue queue);
template <TeamOp Op>
void run(const Op& op, Queue queue);
template <RowOp Op>
void run(const Op& op, Queue queue);
template <QuantizingRowOp Op>
void run(const Op& op, Queue queue);

void run(const LookUp& op, Queue queue);
void run(const Fetch& op, Queue queue);
void run(const Unlock& op, Queue queue);
std::unique_ptr<CacheDevice> make_cache_device(Queue queue);

// Waits for the stream and checks the groups on the host.
void check_groups(const Groups& groups, Queue queue);

// Each set multiplies every pair of formats in ops/gemm_pairs.hpp.
enum class GemmKernels : uint8_t { kHopper, kPortable };

// Fails with the reason if the device can run none of this build's kernels. It creates no context.
GemmKernels gemm_kernels(int device);

}  // namespace ragtile::gpu
