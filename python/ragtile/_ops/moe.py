"""The whole layer on quantized weights, as one PyTorch operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._formats import with_aligned_rows
from ragtile._ops.operand import WEIGHT_FIELDS, weight_schema
from ragtile._ops.quantize import native_parts
from ragtile._ops.registry import define_filling
from ragtile._ops.rows import GATING


def _fill(
    out: Tensor,
    dtype: torch.dtype,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    max_sms: int,
    *rest: Any,
) -> None:
    options = (gate_up_bias, down_bias, rest[2 * WEIGHT_FIELDS :], max_sms)

    def allocate(size: int) -> Tensor:
        return hidden.new_empty(size, dtype=torch.uint8)

    def run(place: Callable[[Tensor], Tensor]) -> None:
        gate_up, down = (
            native_parts(place(rest[first]), *rest[first + 1 : first + WEIGHT_FIELDS])
            for first in (0, WEIGHT_FIELDS)
        )
        _native.moe(out, hidden, gate_up, down, ids, weights, *options, allocate)

    try:
        run(lambda data: data)
    except _native.LayoutError:
        run(with_aligned_rows)


quantized_moe = define_filling(
    "moe",
    "(ScalarType dtype, Tensor hidden, Tensor ids, Tensor weights, Tensor? gate_up_bias,"
    f" Tensor? down_bias, int max_sms, {weight_schema('gate_up')}, {weight_schema('down')},"
    f" {GATING}) -> Tensor",
    lambda dtype, hidden, *_: hidden.new_empty(hidden.shape, dtype=dtype),
    _fill,
)
