"""Finds a weight's format from its scales, and repeats those of tall blocks for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ragtile._tensor.checks import FLOATS, check_tensor
from ragtile._tensor.formats import FP8_1X128, FP8_128X128, ceil_div
from ragtile._tensor.quantized import Quantized

# The rows and columns that share a scale.
Block = tuple[int, int]
MX_BLOCK, GROUP_BLOCK, SQUARE_BLOCK = (1, 32), (1, 128), (128, 128)
_E8M0 = torch.float8_e8m0fnu
_EXPONENTS = (torch.uint8, _E8M0)


def as_exponents(scales: Tensor) -> Tensor:
    """Many writers store E8M0 as bytes."""
    check_tensor("its scale", scales, _EXPONENTS)
    return scales.view(_E8M0)


def _as_float32(scales: Tensor) -> Tensor:
    return (as_exponents(scales) if scales.dtype in _EXPONENTS else scales).float()


def _repeat_rows(scales: Tensor, times: int, rows: int) -> Tensor:
    if times == 1:
        return scales
    return scales.repeat_interleave(times, -2)[..., :rows, :].contiguous()


def _blocked(data: Tensor, scales: Tensor, block: Block) -> Quantized:
    (height, width), rows = block, data.shape[-2]
    if block == SQUARE_BLOCK:
        return Quantized(data, _as_float32(scales), FP8_128X128)
    if width == GROUP_BLOCK[1]:
        return Quantized(data, _repeat_rows(_as_float32(scales), height, rows), FP8_1X128)
    exponents = _repeat_rows(scales.view(torch.uint8), height, rows)
    return Quantized(data, as_exponents(exponents), "mxfp8")


def _shared(data: Tensor, scales: Tensor) -> Quantized:
    return Quantized(data, _as_float32(scales).contiguous(), FP8_1X128)


def fp8(data: Tensor, scales: Tensor, blocks: Sequence[Block] = ()) -> Quantized:
    """FP8 with a scale for each block, matrix or row. The first of `blocks` that fits is taken.

    Blocks are 128 columns wide, or 32 if their scales are E8M0.
    """
    check_tensor("its data", data, (torch.float8_e4m3fn,))
    check_tensor("its scale", scales, (*FLOATS, *_EXPONENTS))
    if data.dim() > 1:
        *leading, rows, columns = data.shape
        for height, width in blocks:
            fits = scales.shape == (*leading, ceil_div(rows, height), ceil_div(columns, width))
            if fits and (width == GROUP_BLOCK[1] or scales.dtype in _EXPONENTS):
                return _blocked(data, scales, (height, width))
    if data.dim() not in (2, 3):
        raise ValueError(f"it has shape {list(data.shape)}, so it is not a matrix or a stack")
    if scales.numel() == 1:
        return _shared(data, scales.reshape(()).expand(*leading, 1, 1))
    if list(scales.shape) in (leading, [*leading, 1], [*leading, 1, 1]):
        return _shared(data, scales.reshape(*leading, 1, 1))
    if list(scales.shape) in ([*leading, rows], [*leading, rows, 1]):
        return _shared(data, scales.reshape(*leading, rows, 1))
    units = ["matrix", "row", *(f"block of {height} by {width}" for height, width in blocks)]
    raise ValueError(
        f"its scale is {scales.dtype} of shape {list(scales.shape)}; FP8 of shape "
        f"{list(data.shape)} needs one for each {' or '.join(dict.fromkeys(units))}"
    )
