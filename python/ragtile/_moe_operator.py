"""The whole layer on quantized weights, as one PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from ragtile import _gating
from ragtile._library import define_filling, native
from ragtile._weight_operands import WEIGHT_FIELDS, retry_aligned, weight_schema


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
    gate_up, down = rest[:WEIGHT_FIELDS], rest[WEIGHT_FIELDS : 2 * WEIGHT_FIELDS]
    options = (gate_up_bias, down_bias, rest[2 * WEIGHT_FIELDS :], max_sms)

    def allocate(size: int) -> Tensor:
        return hidden.new_empty(size, dtype=torch.uint8)

    retry_aligned(
        lambda first, second: native.moe(
            out, hidden, first, second, ids, weights, *options, allocate
        ),
        gate_up,
        down,
    )


quantized_moe = define_filling(
    "moe",
    "(ScalarType dtype, Tensor hidden, Tensor ids, Tensor weights, Tensor? gate_up_bias,"
    f" Tensor? down_bias, int max_sms, {weight_schema('gate_up')}, {weight_schema('down')},"
    f" {_gating.SCHEMA}) -> Tensor",
    lambda dtype, hidden, *_: hidden.new_empty(hidden.shape, dtype=dtype),
    _fill,
)
