"""The expert layer's backward pass, as one operator that writes the gradients it is given."""

from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.moe import OPTIONS
from ragtile._ops.operand import Operand, schema, with_aligned_data
from ragtile._ops.registry import define

GRADIENTS = ("hidden", "weights", "gate_up", "down", "gate_up_bias", "down_bias")
ABSENT = None, None, None, 0  # in place of an operand that no gradient needs


def _transposed(operand: Operand) -> Operand | None:
    # A hook that offloads saved tensors gives them back without their row stride.
    return None if operand[0] is None else with_aligned_data(operand)


def _run(*flat: Any) -> None:
    gradients, dy, hidden, options = flat[:8], flat[8], flat[9:13], flat[21:30]
    weights, routing, preactivations = flat[30:]
    _native.moe_backward(
        lambda size: dy.new_empty(size, dtype=torch.uint8),
        gradients,
        dy,
        None if hidden[0] is None else hidden,
        _transposed(flat[13:17]),
        _transposed(flat[17:21]),
        options,
        weights,
        (routing, preactivations),
    )
    written: list[Tensor] = [gradient for gradient in gradients[:6] if gradient is not None]
    torch.autograd.graph.increment_version(written)


_OUTPUTS = (f"Tensor({alias}!)? d_{name}" for alias, name in zip("abcdef", GRADIENTS, strict=True))
_OPERANDS = (schema(name, optional=True) for name in ("hidden", "gate_up", "down"))
moe_backward = define(
    "moe_backward",
    f"({', '.join(_OUTPUTS)}, bool accumulate_gate_up, bool accumulate_down, Tensor dy,"
    f" {', '.join(_OPERANDS)}, {OPTIONS}, Tensor weights, Tensor routing, Tensor preactivations)"
    " -> ()",
    _run,
    lambda *_: None,
)
