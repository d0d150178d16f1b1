#include "cuda/backend.hpp"
#include "plan/error.hpp"

namespace ragtile::gpu {
namespace {

[[noreturn]] void refuse(Queue queue) {
  plan::fail(RAGTILE_UNSUPPORTED, "the tensors are on cuda:", queue.device,
             ", but this ragtile was built without CUDA; build it again with nvcc on the PATH");
}

}  // namespace

void run(const plan::QuantizeProblem&, Queue queue) { refuse(queue); }
void run(const plan::DequantizeProblem&, Queue queue) { refuse(queue); }
void run(const plan::GemmProblem&, Queue queue) { refuse(queue); }
void run(const plan::DecodingGemmProblem&, Queue queue) { refuse(queue); }
void run(const plan::BothWaysProblem&, Queue queue) { refuse(queue); }
void run(const plan::WeightGradientProblem&, Queue queue) { refuse(queue); }
void run(const plan::BiasGradientProblem&, Queue queue) { refuse(queue); }
void run(const plan::GatedGemmProblem&, Queue queue) { refuse(queue); }
void run(const plan::Guard&, Queue queue) { refuse(queue); }
void run(const plan::Sort&, Queue queue) { refuse(queue); }
void run(const plan::SlotProducts&, Queue queue) { refuse(queue); }
void check_groups(const plan::Groups&, Queue queue) { refuse(queue); }

template <plan::RunStep Step>
void run(const Step&, Queue queue) {
  refuse(queue);
}

template <plan::QuantizingStep Step>
void run(const Step&, Queue queue) {
  refuse(queue);
}

template void run(const plan::QuantizingScatter&, Queue);
template void run(const plan::QuantizingGate&, Queue);
template void run(const plan::Scatter&, Queue);
template void run(const plan::Combine&, Queue);
template void run(const plan::Gate&, Queue);
template void run(const plan::GateGradient&, Queue);

}  // namespace ragtile::gpu
