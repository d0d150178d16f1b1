"""The GEMMs as PyTorch operators, on plain tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile._checks import check_limits
from ragtile._formats import ROW_ALIGNMENT, aligned_copy
from ragtile._library import define, native

_OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? groups"
_OPTIONS = "Tensor? bias=None, bool zero_tail=True, bool validate=False, int max_sms=0"


def _has_aligned_rows(data: Tensor) -> bool:
    *sizes, columns = data.shape
    *strides, column_stride = data.stride()
    for size, stride in zip(sizes, strides, strict=True):
        if size > 1 and (stride % ROW_ALIGNMENT or stride < columns):
            return False
    return (column_stride == 1 or columns == 1) and data.data_ptr() % ROW_ALIGNMENT == 0


def _has_even_rows(tensor: Tensor) -> bool:
    return tensor.dim() != 3 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)


def _run_into(
    multiply: Callable[..., None],
    out: Tensor,
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    groups: Tensor | None,
    bias: Tensor | None = None,
    zero_tail: bool = True,
    validate: bool = False,
    max_sms: int = 0,
) -> None:
    rest = (b_scales, groups, bias, zero_tail, validate, max_sms)
    try:
        return multiply(out, a, a_scales, b, *rest)
    except native.LayoutError:
        pass  # asking first would cost every call a tenth of its host time
    if not (_has_aligned_rows(a) and _has_even_rows(a)):
        a = aligned_copy(a, a.device)
    if not _has_aligned_rows(b):
        b = aligned_copy(b, b.device)
    if not _has_even_rows(a_scales):
        a_scales = a_scales.contiguous()
    return multiply(out, a, a_scales, b, *rest)


def _empty_result(
    a: Tensor, a_scales: Tensor, b: Tensor, *rest: Any, dtype: torch.dtype | None = None
) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2], dtype=dtype or torch.bfloat16)


class Operators(NamedTuple):
    returning: Callable[..., Tensor]
    writing: Callable[..., None]


def _define(name: str, multiply: Callable[..., None]) -> Operators:
    def run(
        a: Tensor, a_scales: Tensor, b: Tensor, *rest: Any, dtype: torch.dtype | None = None
    ) -> Tensor:
        try:
            out = _empty_result(a, a_scales, b, dtype=dtype)
        except RuntimeError:  # if a limit is why there is no room, say that
            check_limits("a", a.shape)
            check_limits("b", b.shape)
            raise
        _run_into(multiply, out, a, a_scales, b, *rest)
        return out

    def run_into(out: Tensor, *arguments: Any) -> None:
        _run_into(multiply, out, *arguments)
        torch.autograd.graph.increment_version(out)

    returning = f"({_OPERANDS}, {_OPTIONS}, *, ScalarType? dtype=None) -> Tensor"
    writing = f"(Tensor(a!) out, {_OPERANDS}, {_OPTIONS}) -> ()"
    return Operators(
        define(name, returning, run, _empty_result),
        define(f"{name}_into", writing, run_into, lambda *_: None),
    )


GROUPED = _define("grouped_gemm", native.grouped_gemm)
MASKED = _define("masked_grouped_gemm", native.masked_grouped_gemm)
SINGLE = _define("gemm", native.gemm)
