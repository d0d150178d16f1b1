// The CPU backend, as the API sees it. Every instruction set gives the same bits.
#pragma once

#include "plan/problems.hpp"
#include "plan/steps.hpp"

namespace ragtile::cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();

void run(const plan::QuantizeProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::DequantizeProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::GemmProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::DecodingGemmProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::BothWaysProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::WeightGradientProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::BiasGradientProblem& problem, InstructionSet set = best_instruction_set());
void run(const plan::GatedGemmProblem&) = delete;  // only a GPU gains by fusing
void run(const plan::Guard&) = delete;             // the host can compare, and raise

void run(const plan::Sort& step, InstructionSet set = best_instruction_set());
void run(const plan::SlotProducts& step, InstructionSet set = best_instruction_set());
template <plan::RunStep Step>
void run(const Step& step, InstructionSet set = best_instruction_set());
template <plan::QuantizingStep Step>
void run(const Step& step, InstructionSet set = best_instruction_set());

}  // namespace ragtile::cpu
