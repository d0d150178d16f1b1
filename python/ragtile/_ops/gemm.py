"""The GEMMs as operators. Each serves every pair of formats."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import Operand, as_aligned_matrix, for_native, with_aligned_data
from ragtile._ops.registry import operator


class GemmOptions(NamedTuple):
    bias: Tensor | None = None
    zero_tail: bool = True
    validate: bool = False
    max_sms: int = 0


class Gemm(NamedTuple):
    returning: Callable[[torch.dtype, Operand, Operand, Tensor | None, GemmOptions], Tensor]
    writing: Callable[[Tensor, Operand, Operand, Tensor | None, GemmOptions], None]


def _empty(dtype: torch.dtype, a: Operand, b: Operand, **_: object) -> Tensor:
    return a.data.new_empty(*a.data.shape[:-1], b.data.shape[-2], dtype=dtype)


def _multiply_adds(a: Operand, b: Operand, **_: object) -> int:
    return math.prod(a.data.shape[:-1]) * b.matrix_size()


def _define(name: str, multiply: Callable[..., None]) -> Gemm:
    def fill(
        out: Tensor, a: Operand, b: Operand, groups: Tensor | None, options: GemmOptions
    ) -> None:
        a, b = for_native(a), for_native(b)
        try:
            return multiply(out, a, b, groups, *options)
        except _native.LayoutError:
            pass  # Checking the layout first would add a tenth to the host time of every call.
        return multiply(out, as_aligned_matrix(a), with_aligned_data(b), groups, *options)

    @operator(name, _empty, multiply_adds=_multiply_adds)
    def returning(
        dtype: torch.dtype, a: Operand, b: Operand, groups: Tensor | None, options: GemmOptions
    ) -> Tensor:
        out = a.data.new_empty(*_native.checked_gemm_shape(a.data, b.data), dtype=dtype)
        fill(out, a, b, groups, options)
        return out

    @operator(f"{name}_into", writes=["out"], multiply_adds=_multiply_adds)
    def writing(
        out: Tensor, a: Operand, b: Operand, groups: Tensor | None, options: GemmOptions
    ) -> None:
        fill(out, a, b, groups, options)
        torch.autograd.graph.increment_version(out)

    return Gemm(returning, writing)


GROUPED = _define("grouped_gemm", _native.grouped_gemm)
MASKED = _define("masked_grouped_gemm", _native.masked_grouped_gemm)
SINGLE = _define("gemm", _native.gemm)
