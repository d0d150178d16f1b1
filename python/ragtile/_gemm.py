from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragtile._checks import (
    FLOATS,
    check_dtype,
    check_flag,
    check_input,
    check_limits,
    check_no_gradient,
)
from ragtile._formats import ROW_ALIGNMENT, aligned_copy
from ragtile._library import define, native
from ragtile._quantized import Quantized, check_quantized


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
    out: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, *rest: Any
) -> None:
    try:
        return native.gemm(out, a, a_scales, b, b_scales, *rest)
    except native.LayoutError:
        pass  # asking first would cost every call a tenth of its host time
    if not (_has_aligned_rows(a) and _has_even_rows(a)):
        a = aligned_copy(a, a.device)
    if not _has_aligned_rows(b):
        b = aligned_copy(b, b.device)
    if not _has_even_rows(a_scales):
        a_scales = a_scales.contiguous()
    return native.gemm(out, a, a_scales, b, b_scales, *rest)


def _run_in_place(out: Tensor, *arguments: Any) -> None:
    _run_into(out, *arguments)
    torch.autograd.graph.increment_version(out)


def _empty_result(dtype: torch.dtype, a: Tensor, _: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2], dtype=dtype)


def _run(dtype: torch.dtype, a: Tensor, a_scales: Tensor, b: Tensor, *rest: Any) -> Tensor:
    if a.numel() > native.MAX_ROWS:
        check_limits("a", a.shape)
    out = _empty_result(dtype, a, a_scales, b)
    _run_into(out, a, a_scales, b, *rest)
    return out


def _define(name: str) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    """The operator that returns its result, and the one that writes into `out`."""
    arguments = (
        "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? offs, Tensor? counts, "
        "Tensor? bias, bool zero_tail, bool validate, int max_sms"
    )
    return (
        define(name, f"(ScalarType dtype, {arguments}) -> Tensor", _run, _empty_result),
        define(
            f"{name}_into", f"(Tensor(a!) out, {arguments}) -> ()", _run_in_place, lambda *_: None
        ),
    )


_GROUPED = _define("grouped_gemm")
_MASKED = _define("masked_grouped_gemm")
_SINGLE = _define("gemm")


def _check_operand(name: str, operand: Quantized, format: str) -> None:
    check_quantized(name, operand)
    if operand.format != format:
        raise ValueError(f"{name} has format {operand.format}; it must be {format}")
    if not 2 <= operand.data.dim() <= 3:
        raise ValueError(
            f"{name} has shape {list(operand.shape)}; it must be a matrix or a stack of matrices"
        )
    check_no_gradient(name, operand.data)
    check_no_gradient(name, operand.scales)


def _multiply(
    operators: tuple[Callable[..., Tensor], Callable[..., None]],
    a: Quantized,
    b: Quantized,
    offs: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    zero_tail: bool,
    validate: bool,
    max_sms: int | None,
) -> Tensor:
    _check_operand("a", a, "fp8_1x128")
    _check_operand("b", b, "fp8_128x128")
    if bias is not None:
        check_input("bias", bias, FLOATS)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS)
    check_flag("zero_tail", zero_tail)
    check_flag("validate", validate)
    if max_sms is not None and not (isinstance(max_sms, int) and 0 < max_sms < 2**31):
        raise ValueError(f"max_sms is {max_sms!r}; it must be a positive integer or None")

    returning, writing = operators
    tensors = (a.data, a.scales, b.data, b.scales, offs, counts, bias)
    if out is None:
        return returning(out_dtype or torch.bfloat16, *tensors, zero_tail, validate, max_sms or 0)
    check_input("out", out, FLOATS)
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    writing(out, *tensors, zero_tail, validate, max_sms or 0)
    return out


def grouped_gemm(
    a: Quantized,
    b: Quantized,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    zero_tail: bool = True,
    validate: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies rows `offs[g-1]:offs[g]` of `a` by `b[g]` transposed, for each group `g`.

    Args:
        a: `fp8_1x128`, `[M, K]`, the groups' rows back to back.
        b: `fp8_128x128`, `[G, N, K]`.
        offs: int32 `[G]`, each group's end row.
        bias: `[G, N]`, added in FP32.
        out: a contiguous `[M, N]` to write into.
        out_dtype: BF16, FP16 or FP32; by default that of `out`, or else BF16.
        zero_tail: write zeros to the rows past `offs[-1]`.
        validate: on a GPU, wait and raise for bad `offs`, which otherwise give an output of NaN.
        max_sms: on a GPU, use at most this many multiprocessors.
    """
    check_input("offs", offs, (torch.int32,))
    return _multiply(_GROUPED, a, b, offs, None, bias, out, out_dtype, zero_tail, validate, max_sms)


def masked_grouped_gemm(
    a: Quantized,
    b: Quantized,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    zero_tail: bool = True,
    validate: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies the first `counts[g]` rows of `a[g]` by `b[g]` transposed.

    `a` is `[G, capacity, K]`, `counts` is int32 `[G]` and the result is `[G, capacity, N]`, its
    other rows following `zero_tail`. The rest is as in `grouped_gemm`.
    """
    check_input("counts", counts, (torch.int32,))
    return _multiply(
        _MASKED, a, b, None, counts, bias, out, out_dtype, zero_tail, validate, max_sms
    )


def gemm(
    a: Quantized,
    b: Quantized,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`grouped_gemm` with one group: `b` is `[N, K]` and `bias` is `[N]`."""
    return _multiply(_SINGLE, a, b, None, None, bias, out, out_dtype, True, False, max_sms)
