"""The expert layer as one autograd node."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._functional.experts import Accumulators, Experts
from ragtile._functional.gradients import gradient_target
from ragtile._functional.weights import Kept, operands_of
from ragtile._ops.moe import ExpertOperands, Factors, LayerOptions, Routing, moe_forward
from ragtile._ops.moe_backward import Gradients, moe_backward
from ragtile._ops.operand import Operand, from_plain
from ragtile._tensor.checks import are_concrete, check_first_derivative


class Saved(NamedTuple):
    """The tensors that a backward pass needs, besides the weights."""

    hidden: Tensor | None
    hidden_scales: Tensor | None
    down_bias: Tensor | None
    weights: Tensor
    sorted_slots: Tensor
    preactivations: Tensor
    slot_rows: Tensor | None  # for expert parallelism
    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class Training(NamedTuple):
    """One call's experts, ready for a forward pass that a backward pass will follow."""

    leaves: tuple[Tensor | None, ...]  # the weights, biases and factors, to give them gradients
    operands: ExpertOperands
    kept: tuple[Kept, Kept]
    accumulators: Accumulators

    @staticmethod
    def of(
        experts: Experts, hidden: Tensor, weights: Tensor, accumulators: Accumulators = (None, None)
    ) -> "Training":
        count, width, inner = experts.down_shape()
        if are_concrete(weights.numel(), count, width, inner):
            rows = inner * (2 if experts.settings.gating.gated else 1)
            _native.check_training_sizes(weights.numel(), count, rows, width)
        gate_up = operands_of(experts.gate_up, hidden.requires_grad)
        before_down = hidden, weights, gate_up.source, experts.gate_up_bias, *experts.factors[:2]
        down = operands_of(
            experts.down, any(t is not None and t.requires_grad for t in before_down)
        )
        leaves = (
            gate_up.source,
            down.source,
            experts.gate_up_bias,
            experts.down_bias,
            *experts.factors,
        )
        return Training(
            tuple(gradient_target(leaf) for leaf in leaves),
            ExpertOperands(gate_up.straight, down.straight, experts.options()),
            (gate_up.kept, down.kept),
            accumulators,
        )

    def save(
        self,
        ctx: Any,
        hidden: Operand,
        weights: Tensor,
        sorted_slots: Tensor,
        preactivations: Tensor,
        slot_rows: Tensor | None = None,
    ) -> None:
        """The node's first inputs are the tokens, the routing weights and `leaves`."""
        _, wants_weights, wants_gate_up, _, _, _, wants_a, wants_b = ctx.needs_input_grad[:8]
        needs_hidden = wants_gate_up or wants_a or wants_b
        rows, scales = (hidden.data, hidden.scales) if needs_hidden else (None, None)
        _, down_bias, *settings, factors = self.operands.options
        ctx.settings = settings
        bias, *adapters = (
            None if each is None else saveable(each)
            for each in (down_bias if wants_weights else None, *factors)
        )
        saved = Saved(
            rows, scales, bias, weights, sorted_slots, preactivations, slot_rows, *adapters
        )
        ctx.save_for_backward(*saved, *self.kept[0].tensors(), *self.kept[1].tensors())
        ctx.encoding, ctx.kept = hidden.encoding, [kept.settings() for kept in self.kept]
        ctx.layouts = [None if t is None else (t.shape, t.dtype) for t in self.leaves]
        # Saving them would check their versions, which other backward passes may change meanwhile.
        ctx.accumulators = self.accumulators


def restore(ctx: Any) -> tuple[Saved, tuple[Kept, Kept]]:
    """What `Training.save` kept. Activation checkpointing lets it be read only once."""
    tensors, count = ctx.saved_tensors, len(Saved._fields)
    half = (len(tensors) + count) // 2
    gate_up, down = tensors[count:half], tensors[half:]
    return Saved(*tensors[:count]), (Kept(*gate_up, *ctx.kept[0]), Kept(*down, *ctx.kept[1]))


def run_backward(
    ctx: Any,
    saved: Saved,
    kept: tuple[Kept, Kept],
    dy: Tensor,
    d_hidden: Tensor | None,
    d_weights: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Fills the gradients that it is given, and returns those of `Training.leaves`."""

    def gradient(index: int) -> Tensor | None:
        if not ctx.needs_input_grad[2 + index]:
            return None
        shape, dtype = ctx.layouts[index]
        if index in (2, 3):
            return dy.new_empty(shape, dtype=torch.float32)  # C++ sums the biases' in this type.
        accumulator: Tensor | None = ctx.accumulators[index] if index < 2 else None
        return dy.new_empty(shape, dtype=dtype) if accumulator is None else accumulator

    gate_up, down, gate_up_bias, down_bias, *factors = map(gradient, range(len(ctx.layouts)))
    adds_gate_up = gate_up is not None and ctx.accumulators[0] is not None
    adds_down = down is not None and ctx.accumulators[1] is not None
    of_experts = gate_up, down, gate_up_bias, down_bias
    first, second = (None if each.data is None else each.transposed() for each in kept)
    hidden, scales = saved.hidden, saved.hidden_scales
    moe_backward(
        Gradients(d_hidden, d_weights, *of_experts, adds_gate_up, adds_down, Factors(*factors)),
        dy,
        None if hidden is None else Operand(hidden, scales, None, ctx.encoding),
        first,
        second,
        LayerOptions._make((None, saved.down_bias, *ctx.settings, Factors._make(saved[-4:]))),
        saved.weights,
        saved.sorted_slots,
        saved.preactivations,
    )
    return (
        None if adds_gate_up else gate_up,
        None if adds_down else down,
        None if gate_up_bias is None else gate_up_bias.to(ctx.layouts[2][1]),
        None if down_bias is None else down_bias.to(ctx.layouts[3][1]),
        *factors,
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
        _gate_up_a: Tensor | None,
        _gate_up_b: Tensor | None,
        _down_a: Tensor | None,
        _down_b: Tensor | None,
        training: Training,
        ids: Tensor,
        expert_map: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows = from_plain(hidden)
        routing = Routing(ids, weights, expert_map)
        out, *saved = moe_forward(dtype, rows, training.operands, routing)
        training.save(ctx, rows, weights, *saved)
        ctx.hidden_dtype = hidden.dtype
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        saved, kept = restore(ctx)
        wants_hidden, wants_weights = ctx.needs_input_grad[:2]
        d_hidden = dy.new_empty(dy.shape, dtype=ctx.hidden_dtype) if wants_hidden else None
        d_weights = saved.weights.new_empty(saved.weights.shape) if wants_weights else None
        gradients = run_backward(ctx, saved, kept, dy, d_hidden, d_weights)
        return d_hidden, d_weights, *gradients, *[None] * 4


def differentiable_moe(
    experts: Experts,
    hidden: Tensor,
    routing: Routing,
    dtype: torch.dtype,
    accumulators: Accumulators,
) -> Tensor:
    """`moe` on checked matrices. It gives the bits of inference."""
    ids, weights, expert_map = routing
    hidden, weights = saveable(hidden), saveable(weights)
    training = Training.of(experts, hidden, weights, accumulators)
    out: Tensor = _Layer.apply(hidden, weights, *training.leaves, training, ids, expert_map, dtype)
    return out
