"""Finds which rows and columns share each scale, and repeats it where a format needs that."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ragtile._checkpoints.readers.common import Block
from ragtile._tensor.checks import FLOATS, check_tensor
from ragtile._tensor.formats import FP8_1X128, FP8_128X128, ceil_div
from ragtile._tensor.quantized import Quantized, as_movable

MX_BLOCK, GROUP_BLOCK, SQUARE_BLOCK = (1, 32), (1, 128), (128, 128)
WIDTHS = (MX_BLOCK[1], GROUP_BLOCK[1])
_E8M0 = torch.float8_e8m0fnu
EXPONENTS = (torch.uint8, _E8M0)


def as_exponents(scales: Tensor) -> Tensor:
    """Many writers store E8M0 as bytes."""
    check_tensor("its scale", scales, EXPONENTS)
    return scales.view(_E8M0)


def _as_float32(scales: Tensor) -> Tensor:
    return (as_exponents(scales) if scales.dtype in EXPONENTS else scales).float()


def _spread(scales: Tensor, heights: Sequence[int], block: int) -> Tensor:
    """Gives each row its block's scales. The blocks start again at each of `heights`."""
    if block == 1:
        return scales
    pieces = as_movable(scales).split([ceil_div(height, block) for height in heights], -2)
    each = zip(pieces, heights, strict=True)
    return torch.cat([own.repeat_interleave(block, -2)[..., :rows, :] for own, rows in each], -2)


@dataclass(frozen=True)
class Pieces:
    """The ways in which a matrix may have been cut by rows, to quantize each piece alone.

    Attributes:
        choices: for each way, the pieces' heights.
        is_usual: its writer takes the first way, so that wins even if the whole fits too.
    """

    choices: Sequence[tuple[int, ...]] = ()
    is_usual: bool = False

    def fitting(self, rows: int, count: int, block: int) -> tuple[int, ...] | None:
        """The heights that give `count` blocks of `block` rows."""
        preferred = [self.choices[0], (rows,)] if self.is_usual else [(rows,)]
        ways = [*preferred, *self.choices]
        fits = [way for way in ways if sum(ceil_div(height, block) for height in way) == count]
        if len(set(fits)) > 1 and fits[0] not in preferred:
            raise ValueError(f"its scales fit pieces of {list(fits[0])} or {list(fits[-1])} rows")
        return next(iter(fits), None)

    def spread_each(self, scales: Tensor, data: Tensor) -> Tensor | None:
        """One scale for each piece, as one for each row."""
        if scales.dim() != data.dim() - 1 or scales.shape[:-1] != data.shape[:-2]:
            return None
        heights = self.fitting(data.shape[-2], scales.shape[-1], data.shape[-2])
        return _spread(scales[..., None], heights, max(heights)) if heights else None


def _blocked(data: Tensor, scales: Tensor, block: Block, pieces: Pieces) -> Quantized | None:
    """Blocks are 128 columns wide, or 32 if their scales are E8M0."""
    (height, width), (*leading, rows, columns) = block, data.shape
    others = [*scales.shape[:-2], *scales.shape[-1:]]
    if scales.dim() != data.dim() or others != [*leading, ceil_div(columns, width)]:
        return None
    if not (heights := pieces.fitting(rows, scales.shape[-2], height)):
        return None
    if block == SQUARE_BLOCK and not any(own % height for own in heights[:-1]):
        return Quantized(data, _as_float32(scales), FP8_128X128)
    if width == GROUP_BLOCK[1]:
        return Quantized(data, _spread(_as_float32(scales), heights, height), FP8_1X128)
    if scales.dtype not in EXPONENTS:
        return None
    return Quantized(data, as_exponents(_spread(scales, heights, height)), "mxfp8")


def _shared(data: Tensor, scales: Tensor, pieces: Pieces) -> Tensor | None:
    """One scale for each matrix, row or piece, as a column."""
    *leading, rows, _ = data.shape
    if scales.numel() == 1:
        return scales.reshape(()).expand(*leading, 1, 1)
    if list(scales.shape) in (leading, [*leading, 1], [*leading, 1, 1]):
        return scales.reshape(*leading, 1, 1)
    if list(scales.shape) in ([*leading, rows], [*leading, rows, 1]):
        return scales.reshape(*leading, rows, 1)
    return pieces.spread_each(scales, data)


def fp8(data: Tensor, scales: Tensor, blocks: Sequence[Block], pieces: Pieces) -> Quantized:
    """The first that fits is taken: one of `blocks`, a shared scale, or one of the usual blocks."""
    check_tensor("its data", data, (torch.float8_e4m3fn,))
    check_tensor("its scale", scales, (*FLOATS, *EXPONENTS))
    for block in blocks:
        if found := _blocked(data, scales, block, pieces):
            return found
    if data.dim() in (2, 3) and (column := _shared(data, scales, pieces)) is not None:
        return Quantized(data, _as_float32(column).contiguous(), FP8_1X128)
    usual = (MX_BLOCK, GROUP_BLOCK, SQUARE_BLOCK)
    for block in usual:
        if found := _blocked(data, scales, block, pieces):
            return found
    if data.dim() not in (2, 3):
        raise ValueError(f"it has shape {list(data.shape)}, so it is not a matrix or a stack")
    sizes = " or ".join(dict.fromkeys(f"{rows} by {width}" for rows, width in (*blocks, *usual)))
    raise ValueError(
        f"its scale is {scales.dtype} of shape {list(scales.shape)}; FP8 of shape "
        f"{list(data.shape)} needs one for each matrix or row, or for each block of {sizes}"
    )
