"""Which of an engine's dense layers the plug-ins take. Their weights are read in place."""

from math import ceil

import torch
from torch import Tensor

from ragtile import Quantized
from ragtile.integrations._engines import BF16, CannotServeError, activation_format

BLOCK_FP8 = "fp8_128x128"


def other_format(name: str) -> CannotServeError:
    return CannotServeError(f"it is a dense layer of {name}, not of BF16 or block FP8")


def check_dense(
    weight: Tensor, scales: Tensor | None, device: torch.device | str
) -> tuple[str, str]:
    """The weights' label for the log, and the format of the activations."""
    dtype, multiple = (torch.bfloat16, 8) if scales is None else (torch.float8_e4m3fn, 16)
    if weight.dtype != dtype:
        raise other_format(str(weight.dtype))
    if weight.dim() != 2 or not weight.is_contiguous() or weight.shape[1] % multiple:
        raise CannotServeError(f"it is a dense layer whose rows are not multiples of {multiple}")
    if scales is None:
        return "BF16", activation_format(BF16, device)
    blocks = tuple(ceil(size / 128) for size in weight.shape)
    if scales.dtype != torch.float32 or scales.shape != blocks:
        raise CannotServeError("it is a dense layer without an FP32 scale for each 128 x 128 block")
    return "block FP8", activation_format(BLOCK_FP8, device)


def dense_weight(weight: Tensor, scales: Tensor | None) -> Tensor | Quantized:
    return weight.data if scales is None else Quantized(weight.data, scales.data, BLOCK_FP8)
