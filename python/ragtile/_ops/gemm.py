"""The GEMMs as PyTorch operators, on plain tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._checks import check_limits
from ragtile._formats import aligned_copy, with_aligned_rows
from ragtile._ops.operand import WEIGHT_FIELDS, weight_schema
from ragtile._ops.quantize import native_parts
from ragtile._ops.registry import define

_OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? groups"
_DECODING_OPERANDS = f"Tensor a, {weight_schema('b')}, Tensor? groups"
_OPTIONS = "Tensor? bias=None, bool zero_tail=True, bool validate=False, int max_sms=0"
_DEFAULTS = (None, True, False, 0)  # the dispatcher drops trailing options that have them


def _has_even_rows(tensor: Tensor) -> bool:
    return tensor.dim() != 3 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)


def _as_rows(a: Tensor) -> Tensor:
    return with_aligned_rows(a) if _has_even_rows(a) else aligned_copy(a, a.device)


def _fill_fp8(
    multiply: Callable[..., None],
    out: Tensor,
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    groups: Tensor | None,
    *options: Any,
) -> None:
    rest = (b_scales, groups, *options, *_DEFAULTS[len(options) :])
    try:
        return multiply(out, a, a_scales, b, *rest)
    except _native.LayoutError:
        pass  # asking first would cost every call a tenth of its host time
    if not _has_even_rows(a_scales):
        a_scales = a_scales.contiguous()
    return multiply(out, _as_rows(a), a_scales, with_aligned_rows(b), *rest)


def _fill_decoding(multiply: Callable[..., None], out: Tensor, a: Tensor, *rest: Any) -> None:
    (b, *fields), (groups, *given) = rest[:WEIGHT_FIELDS], rest[WEIGHT_FIELDS:]
    options = (groups, *given, *_DEFAULTS[len(given) :])
    try:
        return multiply(out, a, native_parts(b, *fields), *options)
    except _native.LayoutError:
        pass
    return multiply(out, _as_rows(a), native_parts(with_aligned_rows(b), *fields), *options)


class Operators(NamedTuple):
    returning: Callable[..., Tensor]
    writing: Callable[..., None]


def _define(name: str, operands: str, b_place: int, fill: Callable[..., None]) -> Operators:
    def empty(*arguments: Any, dtype: torch.dtype | None = None) -> Tensor:
        a: Tensor = arguments[0]
        return a.new_empty(
            *a.shape[:-1], arguments[b_place].shape[-2], dtype=dtype or torch.bfloat16
        )

    def run(*arguments: Any, dtype: torch.dtype | None = None) -> Tensor:
        try:
            out = empty(*arguments, dtype=dtype)
        except RuntimeError:  # if a limit is why there is no room, say that
            check_limits("a", arguments[0].shape)
            check_limits("b", arguments[b_place].shape)
            raise
        fill(out, *arguments)
        return out

    def run_into(out: Tensor, *arguments: Any) -> None:
        fill(out, *arguments)
        torch.autograd.graph.increment_version(out)

    returning = f"({operands}, {_OPTIONS}, *, ScalarType? dtype=None) -> Tensor"
    writing = f"(Tensor(a!) out, {operands}, {_OPTIONS}) -> ()"
    return Operators(
        define(name, returning, run, empty),
        define(f"{name}_into", writing, run_into, lambda *_: None),
    )


class Gemm(NamedTuple):
    fp8: Operators
    decoding: Operators


def _define_both(name: str) -> Gemm:
    decoding = f"decoding_{name}"
    return Gemm(
        _define(name, _OPERANDS, 2, partial(_fill_fp8, getattr(_native, name))),
        _define(
            decoding, _DECODING_OPERANDS, 1, partial(_fill_decoding, getattr(_native, decoding))
        ),
    )


GROUPED = _define_both("grouped_gemm")
MASKED = _define_both("masked_grouped_gemm")
SINGLE = _define_both("gemm")
