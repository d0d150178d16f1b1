// The CPU backend, as the API sees it. Every instruction set gives the same bits.
#pragma once

#include "ops/cache/device.hpp"
#include "ops/moe/gradient_ops.hpp"
#include "ops/moe/low_rank.hpp"
#include "ops/quantize.hpp"
#include "ops/training.hpp"

namespace ragtile {
struct Choice;
struct Fetch;
struct LookUp;
struct Normalize;
struct Unlock;
}  // namespace ragtile

namespace ragtile::cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };

InstructionSet best_instruction_set();

void run(const QuantizeProblem& problem, InstructionSet set = best_instruction_set());
void run(const DequantizeProblem& problem, InstructionSet set = best_instruction_set());
void run(const MGroupedGemm& problem, InstructionSet set = best_instruction_set());
void run(const KGroupedGemm& problem, InstructionSet set = best_instruction_set());
void run(const BothWaysProblem& problem, InstructionSet set = best_instruction_set());
void run(const PlainTranspose& problem, InstructionSet set = best_instruction_set());
void run(const Requantize& problem, InstructionSet set = best_instruction_set());
void run(const Refresh& problem, InstructionSet set = best_instruction_set());
void run(const BiasGradientProblem& problem, InstructionSet set = best_instruction_set());
void run(const Normalize& op, InstructionSet set = best_instruction_set());
void run(const Choice& choice, InstructionSet set = best_instruction_set());

void run(const Sort& op, InstructionSet set = best_instruction_set());
void run(const ActivationGradient& op, InstructionSet set = best_instruction_set());
void run(const Shrink& op, InstructionSet set = best_instruction_set());
void run(const Expand& op, InstructionSet set = best_instruction_set());
void run(const FactorGradient& op, InstructionSet set = best_instruction_set());
template <TeamOp Op>
void run(const Op& op, InstructionSet set = best_instruction_set());
template <RowOp Op>
void run(const Op& op, InstructionSet set = best_instruction_set());
template <QuantizingRowOp Op>
void run(const Op& op, InstructionSet set = best_instruction_set());

void run(const LookUp& op);
void run(const Fetch& op);
void run(const Unlock& op);
std::unique_ptr<CacheDevice> make_cache_device();

}  // namespace ragtile::cpu
