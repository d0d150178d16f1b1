"""The expert layer's backward pass, as one operator that writes the gradients it is given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.moe import Factors, LayerOptions
from ragtile._ops.operand import Operand, with_aligned_data
from ragtile._ops.registry import operator


class Gradients(NamedTuple):
    """The fields of ragtile_moe_gradients. Those that are None are not computed."""

    hidden: Tensor | None
    weights: Tensor | None
    gate_up: Tensor | None
    down: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    accumulate_gate_up: bool
    accumulate_down: bool
    factors: Factors


def _multiply_adds(
    gradients: Gradients,
    dy: Tensor,
    down_transposed: Operand | None,
    options: LayerOptions,
    preactivations: Tensor,
    **_: object,
) -> int:
    first = preactivations.numel() * dy.shape[1]
    second = first // 2 if options.gated else first
    firsts = sum(each is not None for each in (gradients.hidden, gradients.gate_up))
    seconds = sum(each is not None for each in (gradients.down, down_transposed))
    factors = (each for each in (*options.factors, *gradients.factors) if each is not None)
    low_rank = preactivations.shape[0] * sum(math.prod(each.shape[1:]) for each in factors)
    return first * firsts + second * seconds + low_rank


@operator("moe_backward", writes=["gradients"], multiply_adds=_multiply_adds)
def moe_backward(
    gradients: Gradients,
    dy: Tensor,
    hidden: Operand | None,
    gate_up_transposed: Operand | None,
    down_transposed: Operand | None,
    options: LayerOptions,
    weights: Tensor,
    sorted_slots: Tensor,
    preactivations: Tensor,
) -> None:
    """An operand that no gradient needs is None."""
    _native.moe_backward(
        lambda size: dy.new_empty(size, dtype=torch.uint8),
        gradients,
        dy,
        hidden,
        # A hook that offloads saved tensors gives them back without their row stride.
        gate_up_transposed and with_aligned_data(gate_up_transposed),
        down_transposed and with_aligned_data(down_transposed),
        options,
        weights,
        (sorted_slots, preactivations),
    )
    written = (*gradients, *gradients.factors)
    torch.autograd.graph.increment_version([t for t in written if isinstance(t, Tensor)])
