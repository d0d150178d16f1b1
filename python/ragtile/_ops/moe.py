"""The whole expert layer on quantized weights, as operators."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import Operand, as_aligned_matrix, for_native, with_aligned_data
from ragtile._ops.registry import operator


class Factors(NamedTuple):
    """Those of the two weights' adapters."""

    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None


NO_FACTORS = Factors()


class LayerOptions(NamedTuple):
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: int
    clamp: float
    up_offset: float
    interleaved: bool
    gated: bool
    max_sms: int
    activation_format: int
    factors: Factors


class ExpertOperands(NamedTuple):
    gate_up: Operand
    down: Operand
    options: LayerOptions

    def weights_of_each(self) -> int:
        factors = (math.prod(each.shape[1:]) for each in self.options.factors if each is not None)
        return self.gate_up.matrix_size() + self.down.matrix_size() + sum(factors)


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None


class SharedOperands(NamedTuple):
    gate_up: Operand
    down: Operand
    weights: Tensor | None

    def for_native(self) -> "SharedOperands":
        gate_up, down = for_native(self.gate_up), for_native(self.down)
        return SharedOperands(with_aligned_data(gate_up), with_aligned_data(down), self.weights)


def _empty(dtype: torch.dtype, hidden: Operand, **_: object) -> Tensor:
    return torch.empty_like(hidden.data, dtype=dtype, memory_format=torch.contiguous_format)


def _readable(hidden: Operand) -> Operand:
    """C++ reads plain rows at any alignment, as long as they are evenly spaced."""
    if hidden.scales is None and (hidden.data.dim() == 2 or hidden.data.is_contiguous()):
        return hidden
    return as_aligned_matrix(hidden)


def run_layer(
    compute: Callable[..., Tensor],
    result: Tensor | torch.dtype,
    hidden: Operand,
    experts: ExpertOperands,
    *routing: Any,
) -> Tensor:
    """`result` is the tensor to write to, or the type of a new one."""

    def allocate(size: int) -> tuple[Tensor, Tensor]:
        """C++ asks for the result and the workspace once it has checked the sizes."""
        out = _empty(result, hidden) if isinstance(result, torch.dtype) else result
        return out, out.new_empty(size, dtype=torch.uint8)

    gate_up, down = for_native(experts.gate_up), for_native(experts.down)
    try:
        out = compute(allocate, hidden, gate_up, down, experts.options, *routing)
    except _native.LayoutError:
        aligned = _readable(hidden), with_aligned_data(gate_up), with_aligned_data(down)
        out = compute(allocate, *aligned, experts.options, *routing)
    if out is result:
        torch.autograd.graph.increment_version(out)
    return out


def _for_each_slot(experts: ExpertOperands, routing: Routing, **_: object) -> int:
    return routing.ids.numel() * experts.weights_of_each()


def _for_each_row(hidden: Operand, experts: ExpertOperands, **_: object) -> int:
    return math.prod(hidden.data.shape[:-1]) * experts.weights_of_each()


def _with_shared(shared: SharedOperands | None, routing: Routing, **named: Any) -> int:
    each_token = 0 if shared is None else shared.gate_up.matrix_size() + shared.down.matrix_size()
    return _for_each_slot(routing=routing, **named) + routing.ids.shape[0] * each_token


def run_routed(
    result: Tensor | torch.dtype,
    hidden: Operand,
    experts: ExpertOperands,
    routing: Routing,
    shared: SharedOperands | None,
) -> Tensor:
    return run_layer(_native.moe, result, hidden, experts, *routing, shared and shared.for_native())


@operator("moe", _empty, multiply_adds=_with_shared)
def moe(
    dtype: torch.dtype,
    hidden: Operand,
    experts: ExpertOperands,
    routing: Routing,
    shared: SharedOperands | None,
) -> Tensor:
    return run_routed(dtype, hidden, experts, routing, shared)


@operator("moe_into", writes=["out"], multiply_adds=_with_shared)
def moe_into(
    out: Tensor,
    hidden: Operand,
    experts: ExpertOperands,
    routing: Routing,
    shared: SharedOperands | None,
) -> None:
    run_routed(out, hidden, experts, routing, shared)


@operator("masked_moe", _empty, multiply_adds=_for_each_row)
def masked_moe(
    dtype: torch.dtype, hidden: Operand, experts: ExpertOperands, counts: Tensor, zero_tail: bool
) -> Tensor:
    return run_layer(_native.masked_moe, dtype, hidden, experts, counts, zero_tail)


@operator("masked_moe_into", writes=["out"], multiply_adds=_for_each_row)
def masked_moe_into(
    out: Tensor, hidden: Operand, experts: ExpertOperands, counts: Tensor, zero_tail: bool
) -> None:
    run_layer(_native.masked_moe, out, hidden, experts, counts, zero_tail)


def empty_sorted_slots(like: Tensor, experts: int, slots: int) -> Tensor:
    return like.new_empty(experts + 2 * slots, dtype=torch.int32)


def empty_preactivations(gate_up: Operand, slots: int) -> Tensor:
    return gate_up.data.new_empty(slots, gate_up.data.shape[1], dtype=torch.bfloat16)


def _empty_saved(experts: ExpertOperands, routing: Routing) -> tuple[Tensor, Tensor]:
    count, slots = experts.gate_up.data.shape[0], routing.ids.numel()
    sorted_slots = empty_sorted_slots(routing.ids, count, slots)
    return sorted_slots, empty_preactivations(experts.gate_up, slots)


@operator(
    "moe_forward",
    lambda dtype, hidden, experts, routing: (
        _empty(dtype, hidden),
        *_empty_saved(experts, routing),
    ),
    multiply_adds=_for_each_slot,
)
def moe_forward(
    dtype: torch.dtype, hidden: Operand, experts: ExpertOperands, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the sorted slots and the preactivations, for a backward pass."""
    saved = _empty_saved(experts, routing)
    return run_layer(_native.moe, dtype, hidden, experts, *routing, None, saved), *saved
