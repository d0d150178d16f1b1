"""The steps of a backward pass as PyTorch operators, on plain tensors."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import check_limits
from ragtile._formats import FORMATS, empty_aligned, round_up, with_aligned_rows
from ragtile._ops.registry import define, define_filling

if TYPE_CHECKING:
    from ragtile._native import BlockFp8

ROWS = "fp8_1x128"
SQUARES = "fp8_128x128"
_GROUP_ALIGNMENT = 32


class BothWays(NamedTuple):
    """A result that was not asked for has no elements."""

    data: Tensor
    scales: Tensor
    transposed_data: Tensor
    transposed_scales: Tensor


def _empty_scales(x: Tensor, shape: Sequence[int], format: str) -> Tensor:
    """A patch has one scale in each of 128 rows, and writes them fastest side by side."""
    if format == SQUARES:
        return x.new_empty(shape, dtype=torch.float32)
    return x.new_empty(*shape[:-2], shape[-1], shape[-2], dtype=torch.float32).mT


def _empty_side(x: Tensor, shape: tuple[int, ...], format: str | None) -> tuple[Tensor, Tensor]:
    if format is None:
        return x.new_empty(0, dtype=torch.float8_e4m3fn), x.new_empty(0, dtype=torch.float32)
    return (
        empty_aligned(shape, torch.float8_e4m3fn, x.device),
        _empty_scales(x, FORMATS[format].scale_shape(shape, False), format),
    )


def _empty_transposed_groups(x: Tensor, groups: int, format: str) -> tuple[Tensor, Tensor]:
    """The layout of src/plan/transposed.hpp."""
    rows, columns = x.shape
    width = rows + _GROUP_ALIGNMENT * groups
    strides = (round_up(width, _GROUP_ALIGNMENT), 1)
    block_rows, _ = FORMATS[format].scale_shape((columns, width), False)
    return (
        x.new_empty_strided((columns, width), strides, dtype=torch.float8_e4m3fn),
        _empty_scales(x, (block_rows, rows // 128 + groups + 1), format),
    )


def _empty_both_ways(
    x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if offs is None or transposed_format is None:
        transposed = _empty_side(x, tuple(x.mT.shape), transposed_format)
    else:
        transposed = _empty_transposed_groups(x, offs.shape[0], transposed_format)
    return *_empty_side(x, tuple(x.shape), format), *transposed


def quantize_both_ways_into(
    out: BothWays, x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> None:
    def side(format: str | None, data: Tensor, scales: Tensor) -> "BlockFp8 | None":
        return None if format is None else (FORMATS[format].code, data, scales)

    _native.quantize_both_ways(x, offs, side(format, *out[:2]), side(transposed_format, *out[2:]))


def _run_both_ways(
    x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_limits("x", x.shape)
    out = _empty_both_ways(x, offs, format, transposed_format)
    quantize_both_ways_into(BothWays(*out), x, offs, format, transposed_format)
    return out


_both_ways = define(
    "quantize_both_ways",
    "(Tensor x, Tensor? offs, str? format, str? transposed_format)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_both_ways,
    _empty_both_ways,
)


def quantize_both_ways(
    x: Tensor, offs: Tensor | None, format: str | None, transposed_format: str | None
) -> BothWays:
    return BothWays(*_both_ways(x, offs, format, transposed_format))


def _empty_weight_gradient(
    dtype: torch.dtype,
    dy: Tensor,
    dy_scales: Tensor,
    x: Tensor,
    x_scales: Tensor,
    offs: Tensor,
    *_: int,
) -> Tensor:
    return dy.new_empty(offs.shape[0], dy.shape[0], x.shape[0], dtype=dtype)


def _fill_weight_gradient(
    accumulate: bool, out: Tensor, dy: Tensor, dy_scales: Tensor, x: Tensor, *rest: Any
) -> None:
    # A hook that offloads saved tensors gives them back without their pitch.
    dy, x = with_aligned_rows(dy), with_aligned_rows(x)
    _native.weight_gradient(accumulate, out, dy, dy_scales, x, *rest)


_OPERANDS = "Tensor dy, Tensor dy_scales, Tensor x, Tensor x_scales, Tensor offs, int max_sms"
weight_gradient = define_filling(
    "weight_gradient",
    f"(ScalarType dtype, {_OPERANDS}) -> Tensor",
    _empty_weight_gradient,
    lambda out, _, *operands: _fill_weight_gradient(False, out, *operands),
)
add_weight_gradient = define(
    "add_weight_gradient",
    f"(Tensor(a!) out, {_OPERANDS}) -> ()",
    functools.partial(_fill_weight_gradient, True),
    lambda *_: None,
)
bias_gradient = define_filling(
    "bias_gradient",
    "(Tensor dy, Tensor offs) -> Tensor",
    lambda dy, offs: dy.new_empty(offs.shape[0], dy.shape[1], dtype=torch.float32),
    _native.bias_gradient,
)
