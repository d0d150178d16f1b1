"""The expert layer as one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.experts import Accumulators, Experts
from ragtile._functional.gradients import gradient_target
from ragtile._functional.weights import Kept, operands_of
from ragtile._ops.moe import moe_forward
from ragtile._ops.moe_backward import ABSENT, moe_backward
from ragtile._ops.operand import Operand, from_plain
from ragtile._tensor.checks import are_concrete, check_first_derivative


class Training(NamedTuple):
    """One call's experts, ready for a forward pass that a backward pass will follow."""

    leaves: tuple[Tensor | None, ...]  # both weights and both biases, to give them gradients
    arguments: tuple[Any, ...]  # as the layer's operators take them
    kept: tuple[Kept, Kept]
    accumulators: Accumulators

    @staticmethod
    def of(
        experts: Experts, hidden: Tensor, weights: Tensor, accumulators: Accumulators = (None, None)
    ) -> "Training":
        count, width, inner = experts.down_shape()
        if are_concrete(weights.numel(), count, width, inner):
            rows = inner * (2 if experts.gating.gated else 1)
            _native.check_training_sizes(weights.numel(), count, rows, width)
        gate_up = operands_of(experts.gate_up, hidden.requires_grad)
        before_down = hidden, weights, gate_up.source, experts.gate_up_bias
        down = operands_of(
            experts.down, any(t is not None and t.requires_grad for t in before_down)
        )
        leaves = gate_up.source, down.source, experts.gate_up_bias, experts.down_bias
        return Training(
            tuple(gradient_target(leaf) for leaf in leaves),
            (*gate_up.straight, *down.straight, *experts.options()),
            (gate_up.kept, down.kept),
            accumulators,
        )

    def save(self, ctx: Any, hidden: Operand, weights: Tensor, *saved: Tensor) -> None:
        """The node's first inputs are the tokens, the routing weights and `leaves`.

        `saved` is the routing, the preactivations, and then whatever else the node needs.
        """
        wants_weights, wants_gate_up = ctx.needs_input_grad[1:3]
        rows = hidden if wants_gate_up else ABSENT
        down_bias = self.arguments[9] if wants_weights else None
        ctx.save_for_backward(
            *rows[:2], down_bias, weights, *self.kept[0][:3], *self.kept[1][:3], *saved
        )
        ctx.encoding, ctx.kept = rows[3], [kept[3:] for kept in self.kept]
        ctx.options = self.arguments[10:]
        ctx.layouts = [None if t is None else (t.shape, t.dtype) for t in self.leaves]
        # Saving them would check their versions, which other backward passes may change meanwhile.
        ctx.accumulators = self.accumulators


def run_backward(
    ctx: Any, saved: Sequence[Any], dy: Tensor, d_hidden: Tensor | None, d_weights: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Fills the gradients that it is given, and returns those of `Training.leaves`."""
    hidden, scales, down_bias, weights = saved[:4]
    routing, preactivations = saved[10:12]
    kept = Kept(*saved[4:7], *ctx.kept[0]), Kept(*saved[7:10], *ctx.kept[1])
    transposed = [ABSENT if each.data is None else each.transposed() for each in kept]

    def gradient(index: int) -> Tensor | None:
        if not ctx.needs_input_grad[2 + index]:
            return None
        shape, dtype = ctx.layouts[index]
        if index >= 2:
            return dy.new_empty(shape, dtype=torch.float32)  # C++ sums the biases' in this type.
        accumulator: Tensor | None = ctx.accumulators[index]
        return dy.new_empty(shape, dtype=dtype) if accumulator is None else accumulator

    gate_up, down, *biases = (gradient(index) for index in range(4))
    adds = [
        a is not None and g is not None
        for a, g in zip(ctx.accumulators, (gate_up, down), strict=True)
    ]
    moe_backward(
        *(d_hidden, d_weights, gate_up, down, *biases, *adds),
        *(dy, hidden, scales, None, ctx.encoding, *transposed[0], *transposed[1]),
        *(None, down_bias, *ctx.options, weights, routing, preactivations),
    )
    return (
        None if adds[0] else gate_up,
        None if adds[1] else down,
        *(None if b is None else b.to(ctx.layouts[2 + i][1]) for i, b in enumerate(biases)),
    )


def saveable(tensor: Tensor) -> Tensor:
    """PyTorch refuses to save a tensor that was made in inference mode."""
    return tensor.clone() if not torch.compiler.is_compiling() and tensor.is_inference() else tensor


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weights: Tensor,
        _gate_up: Tensor | None,
        _down: Tensor | None,
        _gate_up_bias: Tensor | None,
        _down_bias: Tensor | None,
        training: Training,
        ids: Tensor,
        expert_map: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows = from_plain(hidden)
        results: Sequence[Tensor] = moe_forward(
            dtype, *rows, *training.arguments, ids, weights, expert_map
        )
        out, *saved = results
        training.save(ctx, rows, weights, *saved)
        ctx.hidden_dtype = hidden.dtype
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        saved = ctx.saved_tensors
        wants_hidden, wants_weights = ctx.needs_input_grad[:2]
        d_hidden = dy.new_empty(dy.shape, dtype=ctx.hidden_dtype) if wants_hidden else None
        d_weights = saved[3].new_empty(saved[3].shape) if wants_weights else None
        return d_hidden, d_weights, *run_backward(ctx, saved, dy, d_hidden, d_weights), *[None] * 4


def differentiable_moe(
    experts: Experts,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    dtype: torch.dtype,
    accumulators: Accumulators,
) -> Tensor:
    """`moe` on checked matrices. It gives the bits of inference."""
    hidden, weights = saveable(hidden), saveable(weights)
    training = Training.of(experts, hidden, weights, accumulators)
    out: Tensor = _Layer.apply(hidden, weights, *training.leaves, training, ids, expert_map, dtype)
    return out
