"""`linear` and `route` as operators, each with or without the norm before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import Operand, for_native, from_block_fp8, from_plain, with_aligned_data
from ragtile._ops.registry import operator
from ragtile._tensor.formats import FORMATS, FP8_1X128, empty_aligned


class Norm(NamedTuple):
    """A residual sum and RMSNorm, which ride in the kernel of the product after them.

    For BF16 rows `x`, the sum `s` is `x + residual`, rounded to BF16. The normalized rows are
    `s * rsqrt(mean(s ** 2) + eps) * weight`, computed in FP32 and rounded to BF16.

    Attributes:
        weight: `[K]`, of any float type.
        residual: as `x`. Without it, `s` is `x`.
    """

    weight: Tensor
    eps: float
    residual: Tensor | None = None


class Scoring(NamedTuple):
    bias: Tensor | None
    is_sigmoid: bool
    renormalize: bool
    choice_bias: Tensor | None
    groups: int
    top_groups: int
    scale: float


def _workspace_beside(tensor: Tensor) -> Callable[[int], Tensor]:
    return lambda size: tensor.new_empty(size, dtype=torch.uint8)


def _empty_sum(x: Tensor, norm: Norm) -> Tensor:
    return x.new_empty((0,) if norm.residual is None else x.shape)


def _empty_product(dtype: torch.dtype, x: Tensor, weight: Operand, **_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.data.shape[0], dtype=dtype)


def run_linear(dtype: torch.dtype, x: Tensor, weight: Operand, *rest: Any) -> Tensor:
    """`x` is a matrix, or a contiguous stack of them."""

    def allocate(size: int) -> tuple[Tensor, Tensor]:
        return _empty_product(dtype, x, weight), x.new_empty(size, dtype=torch.uint8)

    weight = for_native(weight)
    try:
        return _native.linear(allocate, x, weight, *rest)
    except _native.LayoutError:
        return _native.linear(allocate, x, with_aligned_data(weight), *rest)


def _for_each_row(x: Tensor, weight: Operand, **_: object) -> int:
    return x.shape[0] * weight.matrix_size()


@operator("linear", _empty_product, multiply_adds=_for_each_row)
def linear(
    dtype: torch.dtype, x: Tensor, weight: Operand, bias: Tensor | None, rows_as: int
) -> Tensor:
    return run_linear(dtype, x, weight, bias, rows_as)


@operator(
    "norm_linear",
    lambda x, norm, weight, **_: (_empty_product(x.dtype, x, weight), _empty_sum(x, norm)),
    multiply_adds=_for_each_row,
)
def norm_linear(
    x: Tensor, norm: Norm, weight: Operand, bias: Tensor | None, rows_as: int
) -> tuple[Tensor, Tensor]:
    total = _empty_sum(x, norm)
    return run_linear(x.dtype, x, weight, bias, rows_as, norm, total), total


def _empty_choice(x: Tensor, top_k: int, **_: object) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], top_k
    return x.new_empty(*shape, dtype=torch.float32), x.new_empty(*shape, dtype=torch.int32)


def _for_each_logit(x: Tensor, weight: Tensor, **_: object) -> int:
    return x.shape[0] * weight.numel()


@operator("route", _empty_choice, multiply_adds=_for_each_logit)
def route(x: Tensor, weight: Tensor, top_k: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
    choice = _empty_choice(x, top_k)
    _native.route(_workspace_beside(x), *choice, x, weight, scoring)
    return choice


def _empty_normalized_choice(
    x: Tensor, norm: Norm, top_k: int, quantizes: bool, **_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The weights, the ids, the normalized rows, their scales if they have any, and the sum."""
    fp8 = FORMATS[FP8_1X128]
    rows = empty_aligned(x.shape, fp8.data_dtype, x.device) if quantizes else x.new_empty(x.shape)
    scales = x.new_empty(
        fp8.scale_shape(x.shape, False) if quantizes else (0,), dtype=torch.float32
    )
    return *_empty_choice(x, top_k), rows, scales, _empty_sum(x, norm)


@operator("norm_route", _empty_normalized_choice, multiply_adds=_for_each_logit)
def norm_route(
    x: Tensor, norm: Norm, weight: Tensor, top_k: int, scoring: Scoring, quantizes: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights, ids, rows, scales, total = results = _empty_normalized_choice(
        x, norm, top_k, quantizes
    )
    normalized = from_block_fp8(FP8_1X128, rows, scales) if quantizes else from_plain(rows)
    _native.route(_workspace_beside(x), weights, ids, x, weight, scoring, norm, total, normalized)
    return results
