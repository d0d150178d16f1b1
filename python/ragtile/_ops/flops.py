"""What `FlopCounterMode` counts for each operator that multiplies.

Only the device knows how many rows belong to a group, so every row counts, and every slot.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ragtile._native import GROUP_ALIGNMENT
from ragtile._ops.operand import logical_shape

# Each takes its operator's arguments, and returns the number of multiply-adds.
_Count = Callable[..., int]


def _gemm(*flat: Any) -> int:
    b, encoding = flat[4], flat[7]
    return math.prod(flat[0].shape[:-1]) * math.prod(logical_shape(b, encoding)[-2:])


def _weight_gradient(*flat: Any) -> int:
    dy: Tensor = flat[0]
    x: Tensor = flat[4]
    groups: int = flat[8].shape[0]
    return dy.shape[0] * x.shape[0] * (x.shape[1] - GROUP_ALIGNMENT * groups)


def _each_row(flat: tuple[Any, ...]) -> int:
    return sum(math.prod(logical_shape(flat[i], flat[i + 3])[-2:]) for i in (4, 8))


def _moe(*flat: Any) -> int:
    return math.prod((*flat[21].shape, _each_row(flat)))


def _masked_moe(*flat: Any) -> int:
    return math.prod((*flat[0].shape[:-1], _each_row(flat)))


def _moe_backward(*flat: Any) -> int:
    d_hidden, _, d_gate_up, d_down = flat[:4]
    dy, down_transposed, gated, preactivations = flat[8], flat[17], flat[27], flat[32]
    first = math.prod((*preactivations.shape, dy.shape[1]))
    second = first // 2 if gated else first
    products = (d_hidden, first), (d_gate_up, first), (d_down, second), (down_transposed, second)
    return sum(count for tensor, count in products if tensor is not None)


def _register(name: str, count: _Count, skipped: int) -> None:
    def flops(*arguments: Any, **_options: Any) -> int:
        return 2 * count(*arguments[skipped:])

    register_flop_formula(getattr(torch.ops.ragtile, name), get_raw=True)(flops)


def register_flop_formulas() -> None:
    """Call it once the operators exist. Some take their result, or its type, first."""
    for name in ("gemm", "grouped_gemm", "masked_grouped_gemm"):
        _register(name, _gemm, 0)
        _register(f"{name}_into", _gemm, 1)
    for count, names in (
        (_weight_gradient, ("weight_gradient", "add_weight_gradient")),
        (_moe, ("moe", "moe_into", "moe_forward")),
        (_masked_moe, ("masked_moe", "masked_moe_into")),
    ):
        for name in names:
            _register(name, count, 1)
    _register("moe_backward", _moe_backward, 0)
