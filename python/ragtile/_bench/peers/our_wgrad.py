"""ragtile's weight gradient alone. No public function runs it, so this calls the operators."""

import torch

from ragtile._bench.harness.candidate import Candidate
from ragtile._bench.problems.training import FP8_ERROR, TrainingInputs
from ragtile._ops.training import (
    add_weight_gradient,
    quantize_both_ways,
    weight_gradient,
)


def wgrad(inputs: TrainingInputs, accumulate: bool) -> Candidate:
    dy = quantize_both_ways(inputs.dy, inputs.offs, None, "fp8_1x128").transposed("fp8_1x128")
    x = quantize_both_ways(inputs.x, inputs.offs, None, "fp8_128x128").transposed("fp8_128x128")
    operands = dy, x, inputs.offs, 0
    if not accumulate:
        return Candidate(lambda: weight_gradient(torch.bfloat16, *operands), tolerance=FP8_ERROR)
    total = torch.zeros_like(inputs.weight, dtype=torch.float32)
    return Candidate(lambda: add_weight_gradient(total, *operands) or total, tolerance=FP8_ERROR)
