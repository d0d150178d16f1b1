"""The GEMMs as operators. Each serves every pair of formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragtile import _native
from ragtile._ops.operand import as_aligned_matrix, for_native, schema, with_aligned_data
from ragtile._ops.registry import define

# The dispatcher drops trailing arguments that have their defaults, and C++ has the same ones.
_ARGUMENTS = (
    f"{schema('a')}, {schema('b')}, Tensor? groups,"
    " Tensor? bias=None, bool zero_tail=True, bool validate=False, int max_sms=0"
)


class Gemm(NamedTuple):
    returning: Callable[..., Tensor]
    writing: Callable[..., None]


def _fake(*arguments: Any, dtype: torch.dtype | None = None) -> Tensor:
    a: Tensor = arguments[0]
    return a.new_empty(*a.shape[:-1], arguments[4].shape[-2], dtype=dtype or torch.bfloat16)


def _define(name: str, multiply: Callable[..., None]) -> Gemm:
    def fill(out: Tensor, arguments: Any) -> None:
        a, b, rest = for_native(arguments[:4]), for_native(arguments[4:8]), arguments[8:]
        try:
            return multiply(out, a, b, *rest)
        except _native.LayoutError:
            pass  # Checking the layout first would add a tenth to the host time of every call.
        return multiply(out, as_aligned_matrix(a), with_aligned_data(b), *rest)

    def run(*arguments: Any, dtype: torch.dtype | None = None) -> Tensor:
        a: Tensor = arguments[0]
        shape = _native.checked_gemm_shape(a, arguments[4])
        out = a.new_empty(*shape, dtype=dtype or torch.bfloat16)
        fill(out, arguments)
        return out

    def run_into(out: Tensor, *arguments: Any) -> None:
        fill(out, arguments)
        torch.autograd.graph.increment_version(out)

    return Gemm(
        define(name, f"({_ARGUMENTS}, *, ScalarType? dtype=None) -> Tensor", run, _fake),
        define(f"{name}_into", f"(Tensor(a!) out, {_ARGUMENTS}) -> ()", run_into, lambda *_: None),
    )


GROUPED = _define("grouped_gemm", _native.grouped_gemm)
MASKED = _define("masked_grouped_gemm", _native.masked_grouped_gemm)
SINGLE = _define("gemm", _native.gemm)
