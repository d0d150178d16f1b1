// The CUDA backend, as the API sees it. A build without nvcc links absent.cpp in its place.
#pragma once

#include "plan/problems.hpp"
#include "plan/steps.hpp"

namespace ragtile::gpu {

struct Queue {
  int device;
  void* stream;
};

void run(const plan::QuantizeProblem& problem, Queue queue);
void run(const plan::DequantizeProblem& problem, Queue queue);
void run(const plan::GemmProblem& problem, Queue queue);
void run(const plan::DecodingGemmProblem& problem, Queue queue);
void run(const plan::BothWaysProblem& problem, Queue queue);
void run(const plan::WeightGradientProblem& problem, Queue queue);
void run(const plan::BiasGradientProblem& problem, Queue queue);
void run(const plan::GatedGemmProblem& problem, Queue queue);
void run(const plan::Guard& guard, Queue queue);

void run(const plan::Sort& step, Queue queue);
void run(const plan::SlotProducts& step, Queue queue);
template <plan::RunStep Step>
void run(const Step& step, Queue queue);
template <plan::QuantizingStep Step>
void run(const Step& step, Queue queue);

// Waits for the stream and checks the groups on the host.
void check_groups(const plan::Groups& groups, Queue queue);

}  // namespace ragtile::gpu
