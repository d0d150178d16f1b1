from typing import Any

import torch
from torch import Tensor

from ragtile._checks import (
    FLOATS,
    check_dtype,
    check_flag,
    check_input,
    check_no_gradient,
    check_tensor,
    checked_max_sms,
)
from ragtile._ops.gemm import GROUPED, MASKED, SINGLE, Gemm, Operators
from ragtile._ops.operand import weight_fields
from ragtile._quantized import Quantized, check_quantized


def _check_operand(name: str, operand: Quantized, formats: tuple[str, ...]) -> None:
    check_quantized(name, operand)
    if operand.format not in formats:
        raise ValueError(f"{name} has format {operand.format}; it must be {' or '.join(formats)}")
    if not 2 <= len(operand.shape) <= 3:
        raise _rank_error(name, operand.shape)
    check_no_gradient(name, operand.data)
    check_no_gradient(name, operand.scales)


def _rank_error(name: str, shape: torch.Size) -> ValueError:
    return ValueError(f"{name} has shape {list(shape)}; it must be a matrix or a stack of matrices")


def _checked_operands(variants: Gemm, a: Any, b: Quantized) -> tuple[Operators, tuple[object, ...]]:
    _check_operand("b", b, ("fp8_128x128", "mxfp8", "mxfp4", "nvfp4"))
    if b.format == "fp8_128x128":
        _check_operand("a", a, ("fp8_1x128",))
        return variants.fp8, (a.data, a.scales, b.data, b.scales)
    if isinstance(a, Quantized):
        raise ValueError(
            f"b has format {b.format}, so a must be a plain BF16 tensor, not quantized"
        )
    check_input("a", a, (torch.bfloat16,))
    if not 2 <= a.dim() <= 3:
        raise _rank_error("a", a.shape)
    check_no_gradient("b", b.global_scale)
    return variants.decoding, (a, *weight_fields(b))


def _multiply(
    variants: Gemm,
    a: Quantized | Tensor,
    b: Quantized,
    groups: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    zero_tail: bool,
    validate: bool,
    max_sms: int | None,
) -> Tensor:
    operators, operands = _checked_operands(variants, a, b)
    if bias is not None:
        check_input("bias", bias, FLOATS)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS)
    check_flag("zero_tail", zero_tail)
    check_flag("validate", validate)

    operands += (groups,)
    options = (bias, zero_tail, validate, checked_max_sms(max_sms))
    if out is None:
        if bias is None and out_dtype is None and options[1:] == (True, False, 0):
            return operators.returning(*operands)  # each argument costs about half a microsecond
        return operators.returning(*operands, *options, dtype=out_dtype)
    check_input("out", out, FLOATS)
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    operators.writing(out, *operands, *options)
    return out


def grouped_gemm(
    a: Quantized | Tensor,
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
        a: `[M, K]`, the groups' rows back to back.
        b: `[G, N, K]`. It is `fp8_128x128` with `a` in `fp8_1x128`; or it is `mxfp8`, `mxfp4` or
            `nvfp4` with `a` a plain BF16 tensor.
        offs: int32 `[G]`, each group's end row.
        bias: `[G, N]`, added in FP32.
        out: a contiguous `[M, N]` to write into.
        out_dtype: BF16, FP16 or FP32; by default that of `out`, or else BF16.
        zero_tail: write zeros to the rows past `offs[-1]`.
        validate: on a GPU, wait and raise for bad `offs`, which otherwise give an output of NaN.
        max_sms: on a GPU, use at most this many multiprocessors.
    """
    check_tensor("offs", offs, (torch.int32,))
    return _multiply(GROUPED, a, b, offs, bias, out, out_dtype, zero_tail, validate, max_sms)


def masked_grouped_gemm(
    a: Quantized | Tensor,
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
    check_tensor("counts", counts, (torch.int32,))
    return _multiply(MASKED, a, b, counts, bias, out, out_dtype, zero_tail, validate, max_sms)


def gemm(
    a: Quantized | Tensor,
    b: Quantized,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`grouped_gemm` with one group: `b` is `[N, K]` and `bias` is `[N]`."""
    return _multiply(SINGLE, a, b, None, bias, out, out_dtype, True, False, max_sms)
