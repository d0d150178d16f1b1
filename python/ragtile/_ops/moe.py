"""The whole expert layer on quantized weights, as one operator."""

from typing import Any

import torch
from torch import Tensor

from ragtile import _native
from ragtile._formats import FP8_1X128
from ragtile._ops.operand import Operand, encoding_of, for_native, schema, with_aligned_data
from ragtile._ops.registry import define

# What the operator takes for each `activation_format`.
ACTIVATION_FORMATS = {None: 0, FP8_1X128: encoding_of(FP8_1X128)}


def _empty(dtype: torch.dtype, hidden: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(hidden, dtype=dtype, memory_format=torch.contiguous_format)


def moe_without_dispatcher(
    dtype: torch.dtype,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Operand,
    down: Operand,
    *options: Any,
) -> Tensor:
    """For arguments that pass `can_skip_dispatcher`. `options` are the operator's last eight."""

    def allocate(size: int) -> tuple[Tensor, Tensor]:
        """C++ asks for the result and the workspace once it has checked the sizes."""
        return _empty(dtype, hidden), hidden.new_empty(size, dtype=torch.uint8)

    gate_up, down = for_native(gate_up), for_native(down)
    try:
        return _native.moe(allocate, hidden, ids, weights, gate_up, down, *options)
    except _native.LayoutError:
        pass
    gate_up, down = with_aligned_data(gate_up), with_aligned_data(down)
    return _native.moe(allocate, hidden, ids, weights, gate_up, down, *options)


def _run(dtype: torch.dtype, hidden: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return moe_without_dispatcher(dtype, hidden, ids, weights, rest[:4], rest[4:8], *rest[8:])


quantized_moe = define(
    "moe",
    "(ScalarType dtype, Tensor hidden, Tensor ids, Tensor weights,"
    f" {schema('gate_up')}, {schema('down')}, Tensor? gate_up_bias, Tensor? down_bias,"
    " int activation, float clamp, float up_offset, bool interleaved, int max_sms,"
    " int activation_format) -> Tensor",
    _run,
    _empty,
)
